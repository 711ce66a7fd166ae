// Finishing a run that has failed. By then the editor has moved its seeds on, so the workflow on the canvas would sample
// again. The failed job itself is posted once more, with the switch, and ComfyUI still has its latents.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const SWITCH = "TileEveryVideoVAE";

let failed; // the server's latest job, if it has failed and has not been posted again
let lastFinishedId;
let isButtonPressed = false;
let hasSettingChanged = false;

export function noteThatTheSettingChanged() {
  hasSettingChanged = true;
}

export async function lookForAFailedRun() {
  const history = await (await api.fetchApi("/history?max_items=1")).json();
  const [id, job] = Object.entries(history)[0] ?? [];
  const end = job?.status?.messages.find(([event]) => event === "execution_error" || event === "execution_interrupted");
  failed = undefined;
  if (!end || id === lastFinishedId) return;
  const [, , prompt, extra, outputs] = job.prompt;
  // Validation has unwrapped the values that are lists, which would now be taken for links.
  for (const { inputs } of Object.values(prompt))
    for (const [name, value] of Object.entries(inputs))
      if (Array.isArray(value) && !isLink(value, prompt)) inputs[name] = { __value__: value };
  failed = { id, prompt, outputs, workflow: extra.extra_pnginfo?.workflow, node: end[1].node_id };
}

const isLink = (value, prompt) => Array.isArray(value) && typeof value[0] === "string" && value[0] in prompt;
const isOfThisWorkflow = () => failed?.workflow !== undefined && failed.workflow.id === app.graph.id;
const switchesIn = (prompt) => Object.keys(prompt).filter((id) => prompt[id].class_type === SWITCH);
const nameOfTheFailedNode = () => `${failed.prompt[failed.node]?._meta?.title ?? "a node"} (#${failed.node})`;

export function offerToFinish() {
  if (!isOfThisWorkflow()) return undefined;
  const onClick = () => {
    isButtonPressed = true;
    app.queuePrompt(0, 1);
  };
  return { line: `The last run stopped in ${nameOfTheFailedNode()}.`, button: { text: "Finish that run", onClick } };
}

// These nodes and all that they come from, by id.
function upstream(prompt, ids) {
  const found = new Set(ids.filter((id) => id in prompt));
  for (const id of found)
    for (const value of Object.values(prompt[id].inputs)) if (isLink(value, prompt)) found.add(value[0]);
  return Object.fromEntries([...found].map((id) => [id, prompt[id]]));
}

// The editor draws a new value for a seed, and for a text with {a|b}, each time that it posts a job.
function changesByItself(type, name) {
  const input = LiteGraph.registered_node_types[type]?.nodeData?.inputs?.[name];
  return name.includes("seed") || Boolean(input?.control_after_generate || input?.dynamicPrompts);
}

function hasOnlyTheSwitchChanged(prompt) {
  const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
  const settingsIn = (job) => Object.values(upstream(job, switchesIn(job))).map((entry) => entry.inputs);
  if (!hasSettingChanged && same(settingsIn(prompt), settingsIn(failed.prompt))) return false;
  return Object.entries(upstream(failed.prompt, [failed.node])).every(([id, { class_type, inputs }]) => {
    const isSame = (name) => changesByItself(class_type, name) || same(inputs[name], prompt[id].inputs[name]);
    return prompt[id]?.class_type === class_type && Object.keys(inputs).every(isSame);
  });
}

function failedJobWithTheSwitchOf(prompt) {
  const others = Object.entries(failed.prompt).filter(([, entry]) => entry.class_type !== SWITCH);
  return { output: { ...Object.fromEntries(others), ...upstream(prompt, switchesIn(prompt)) }, workflow: failed.workflow };
}

// The switch's own play button, which is the nearest one after it has been added, asks for it too. It would otherwise
// post the new seeds, for which ComfyUI may drop the latent from its cache.
async function shouldFinish(prompt, targets) {
  const switches = switchesIn(prompt);
  const isAsked = isButtonPressed || (targets.length > 0 && targets.every((id) => switches.includes(id)));
  const mayBeMeant = targets.length === 0 && (hasSettingChanged || switches.length > 0);
  isButtonPressed = false;
  if (!isAsked && !mayBeMeant) return false;
  await lookForAFailedRun();
  return isOfThisWorkflow() && (isAsked || hasOnlyTheSwitchChanged(prompt));
}

app.registerExtension({
  name: "TiledVideoVAE.failedRun",
  setup() {
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = async function (number, job, options, ...more) {
      const finishes = await shouldFinish(job.output, options?.partialExecutionTargets ?? []);
      hasSettingChanged = false;
      if (!finishes) return queuePrompt.call(this, number, job, options, ...more);

      const { id, outputs } = failed;
      const detail = `This finishes the run that stopped in ${nameOfTheFailedNode()}. Press Run again for a new one.`;
      const again = failedJobWithTheSwitchOf(job.output);
      const answer = await queuePrompt.call(this, number, again, { ...options, partialExecutionTargets: outputs }, ...more);
      lastFinishedId = id;
      app.extensionManager.toast.add({ severity: "info", summary: "Tiled Video VAE", detail, life: 10_000 });
      return answer;
    };
  },
});
