// Finishing a run that has failed. By then the editor has moved its seeds on, so the workflow on the canvas would
// sample again. With the failed job's seeds and the switch, ComfyUI takes the latents from its cache.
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
  // A history that holds NaN is no JSON, and must not keep the user from running.
  const history = await api
    .fetchApi("/history?max_items=1")
    .then((answer) => answer.json())
    .catch(() => ({}));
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

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const choicesIn = (workflow) => JSON.stringify(workflow).match(/\{[^{}":]*\|[^{}":]*\}/g);

// Whether the editor has changed an input's value since the failed run: a seed, or a text with choices such as {a|b}.
// Among a workflow's values, the word for what happens to a number after each run comes right after that number.
function hasChangedByItself(type, name, oldValue, workflow) {
  const input = LiteGraph.registered_node_types[type]?.nodeData?.inputs?.[name];
  const stored = JSON.stringify(failed.workflow);
  if (typeof oldValue === "string") {
    const wasDrawn = Boolean(input?.dynamicPrompts) && !stored.includes(JSON.stringify(oldValue));
    return wasDrawn && choicesIn(workflow) !== null && same(choicesIn(workflow), choicesIn(failed.workflow));
  }
  if (typeof oldValue !== "number") return false;
  const isFollowedBy = (words) => new RegExp(`[[,]${oldValue},"(${words})`).test(stored);
  if (isFollowedBy("randomize|increment|decrement"))
    return name.includes("seed") || Boolean(input?.control_after_generate);
  return name.includes("seed") && !isFollowedBy("fixed"); // a subgraph keeps the word apart from the number
}

// The user's job, with what has changed by itself put back. It is undefined if the user has changed a node before
// the one that failed.
function withTheFailedRunsSeeds({ output, workflow }) {
  const restored = structuredClone(output);
  let stored = JSON.stringify(workflow);
  for (const [id, { class_type, inputs }] of Object.entries(restored)) {
    const old = failed.prompt[id]?.class_type === class_type ? failed.prompt[id].inputs : {};
    for (const [name, value] of Object.entries(inputs)) {
      if (Array.isArray(value) || value === old[name] || !hasChangedByItself(class_type, name, old[name], workflow))
        continue;
      inputs[name] = old[name];
      // Saved files hold the workflow, which must have the seed that made them. A drawn seed is too long to recur.
      const number =
        value > 1e9 ? `(?<=[[,])${value}(?=[\\],])` : `(?<=[[,])${value}(?=,"(randomize|increment|decrement))`;
      if (typeof value === "number") stored = stored.replace(new RegExp(number, "g"), old[name]);
    }
  }
  const before = Object.keys(upstream(failed.prompt, [failed.node])).filter((id) => id !== failed.node);
  const isAsItWas = before.every((id) => isTheSameNode(failed.prompt[id], restored[id]));
  return isAsItWas ? { output: restored, workflow: JSON.parse(stored) } : undefined;
}

function isTheSameNode(old, entry) {
  if (entry?.class_type !== old.class_type) return false;
  return Object.keys({ ...old.inputs, ...entry.inputs }).every((name) => same(old.inputs[name], entry.inputs[name]));
}

function hasTheSwitchChanged(prompt) {
  const settingsIn = (job) => Object.values(upstream(job, switchesIn(job))).map((entry) => entry.inputs);
  return hasSettingChanged || !same(settingsIn(prompt), settingsIn(failed.prompt));
}

function failedJobWithTheSwitchOf(prompt) {
  const others = Object.entries(failed.prompt).filter(([, entry]) => entry.class_type !== SWITCH);
  return {
    output: { ...Object.fromEntries(others), ...upstream(prompt, switchesIn(prompt)) },
    workflow: failed.workflow,
  };
}

// The job that finishes the failed run and its outputs, or undefined if the user's own job should be posted.
// The switch's own play button, which is the nearest one after it has been added, does as "Finish that run" does. It
// would otherwise post the new seeds, for which ComfyUI may drop the latent from its cache.
async function finishing(job, targets) {
  const switches = switchesIn(job.output);
  const isAsked = isButtonPressed || (targets.length > 0 && targets.every((id) => switches.includes(id)));
  isButtonPressed = false;
  if (!hasSettingChanged && switches.length === 0) return undefined;
  await lookForAFailedRun();
  if (!isOfThisWorkflow()) return undefined;
  if (isAsked) return { job: failedJobWithTheSwitchOf(job.output), targets: failed.outputs };
  const restored = hasTheSwitchChanged(job.output) && withTheFailedRunsSeeds(job);
  return restored ? { job: restored, targets: targets.length ? targets : undefined } : undefined;
}

app.registerExtension({
  name: "TiledVideoVAE.failedRun",
  setup() {
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = async function (number, job, options, ...more) {
      const again = await finishing(job, options?.partialExecutionTargets ?? []);
      hasSettingChanged = false;
      if (!again) return queuePrompt.call(this, number, job, options, ...more);

      const { id } = failed;
      const detail = `This finishes the run that stopped in ${nameOfTheFailedNode()}. Press Run again for a new one.`;
      const answer = await queuePrompt.call(
        this,
        number,
        again.job,
        { ...options, partialExecutionTargets: again.targets },
        ...more,
      );
      lastFinishedId = id;
      app.extensionManager.toast.add({ severity: "info", summary: "Tiled Video VAE", detail, life: 10_000 });
      return answer;
    };
  },
});
