// Shows each node's result on the node. Results belong to the workflow that was run, and are never saved with it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { SWITCH, lookForAFailedRun, offerToFinish } from "./failed_run.js";
import { WARNING_BACKGROUND, WARNING_TEXT, isOurs, showPanel } from "./panel.js";

const BADGE_LETTERS = 60; // a badge is one line
const REMEMBERED_RUNS = 1000;
const IS_ON = { lines: ["On: every video VAE of this workflow is tiled."] };
const IS_OFF = { lines: ["Off: ComfyUI's own code runs."] };

const runs = new Map(); // by id, those that this page has posted: the workflow, and its nodes then
const results = new WeakMap(); // a workflow: by execution id, the node's type and its report
const badges = new WeakMap(); // a node: its badge
let queueing = Promise.resolve(); // a run's first events can overtake the answer that gives its id
let loading = 0; // while a workflow is opened, the canvas and `activeWorkflow` do not belong together

const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

function resultsOf(workflow) {
  if (!results.has(workflow)) results.set(workflow, new Map());
  return results.get(workflow);
}

function reportOf(node, id, found) {
  const result = found.get(id);
  return result?.type === node.type ? result.report : undefined;
}

function* nodesIn(graph, prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* nodesIn(node.subgraph, `${prefix}${node.id}:`);
  }
}

// A node that is not ours gets a badge with its first warning, and a subgraph's node with the first from inside it.
function showBadge(node, warnings, where = "") {
  const count = warnings.length === 1 ? "Warning" : `${warnings.length} warnings`;
  let text = warnings.length ? `${count}${where}. ${warnings[0]}` : undefined;
  if (text?.length > BADGE_LETTERS) text = `${text.slice(0, BADGE_LETTERS)}…`;
  if (badges.get(node)?.text === text) return;

  const oldValue = node.badges;
  node.badges = oldValue.filter((each) => each !== badges.get(node));
  badges.set(node, text && new LGraphBadge({ text, fgColor: WARNING_TEXT, bgColor: WARNING_BACKGROUND }));
  if (text) node.badges.push(badges.get(node));
  // Nodes 2.0 draws the badges again on this event, and the canvas when it is dirty.
  node.graph.trigger("node:property:changed", { nodeId: node.id, property: "badges", oldValue, newValue: node.badges });
  node.setDirtyCanvas(true, true);
}

function warningsInside(node, id, found) {
  return [...nodesIn(node.subgraph, `${id}:`)]
    .filter(([, inner]) => inner.type !== SWITCH) // it repeats those of other nodes
    .flatMap(([innerId, inner]) =>
      (reportOf(inner, innerId, found)?.warnings ?? []).map((text) => `${inner.title}: ${text}`),
    );
}

function reportOfTheSwitch(node, summary) {
  if (node.mode !== LiteGraph.ALWAYS) return IS_OFF;
  const report = summary?.lines.length || summary?.warnings.length ? summary : IS_ON;
  const offer = offerToFinish();
  return offer ? { ...report, lines: [...report.lines, offer.line], button: offer.button } : report;
}

function refresh() {
  if (loading || !activeWorkflow()) return;
  const found = resultsOf(activeWorkflow());
  for (const [id, node] of nodesIn(app.graph)) {
    const report = reportOf(node, id, found);
    if (node.subgraph) showBadge(node, warningsInside(node, id, found), " inside");
    else if (node.type === SWITCH) showPanel(node, reportOfTheSwitch(node, report));
    else if (isOurs(node)) showPanel(node, report);
    else showBadge(node, report?.warnings ?? []);
  }
}

// `change` gets the event, the results of the run's workflow, and the run. Jobs that others have posted are left out.
function on(event, change) {
  api.addEventListener(event, async ({ detail }) => {
    await queueing;
    const run = runs.get(detail.prompt_id);
    if (run) change(detail, resultsOf(run.workflow), run);
    if (run) refresh();
  });
}

function noteEachRun() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...given) {
    const nodes = [...nodesIn(app.graph)].map(([id, node]) => [
      id,
      { type: node.type, title: node.title, ours: isOurs(node) },
    ]);
    const hasSwitch = Object.values(given[1].output).some((entry) => entry.class_type === SWITCH);
    const run = { workflow: activeWorkflow(), nodes: new Map(nodes), hasSwitch };
    const answer = queuePrompt.apply(this, given);
    const noted = answer.then(
      (queued) => runs.set(queued.prompt_id, run),
      () => {},
    );
    queueing = Promise.all([queueing, noted]);
    if (runs.size > REMEMBERED_RUNS) runs.delete(runs.keys().next().value);
    return answer;
  };
}

function update(found, run, id, change) {
  found.set(id, { type: run.nodes.get(id)?.type, report: { ...found.get(id)?.report, ...change } });
}

// A badge holds only a few words, and with no switch nothing else would show the rest.
function announceNewWarnings(found, run, id, warnings) {
  const node = run.nodes.get(id);
  if (run.hasSwitch || !node || node.ours) return;
  for (const detail of warnings.filter((text) => !found.get(id)?.report.warnings?.includes(text)))
    app.extensionManager.toast.add({ severity: "warn", summary: `${node.title} (#${id})`, detail, life: 15_000 });
}

function followRuns() {
  on("execution_cached", ({ nodes }, found) => {
    for (const id of [...found.keys()]) if (!nodes.includes(id)) found.delete(id);
  });
  on("executed", ({ node, display_node, output }, found, run) => {
    if (!output?.tiled_video_vae) return;
    const file = output.videos?.length === 1 ? output.videos[0] : undefined;
    update(found, run, String(display_node ?? node), {
      ...JSON.parse(output.tiled_video_vae.at(-1)),
      file,
      frame: undefined,
    });
  });
  on("tiled_video_vae.report", ({ node, report }, found, run) => {
    announceNewWarnings(found, run, node, report.warnings);
    update(found, run, node, report);
  });
  on("tiled_video_vae.frame", ({ node, frame }, found, run) => update(found, run, node, { frame }));
  for (const end of ["execution_error", "execution_interrupted"])
    on(end, (_, found) => found.forEach(({ report }) => delete report.frame));
}

async function refreshTheSwitch() {
  refresh();
  if (![...nodesIn(app.graph)].some(([, node]) => node.type === SWITCH)) return;
  await lookForAFailedRun();
  refresh();
}

function followTheOpenWorkflow() {
  const loadGraphData = app.loadGraphData;
  app.loadGraphData = async function (...given) {
    loading += 1;
    try {
      return await loadGraphData.apply(this, given);
    } finally {
      loading -= 1;
      setTimeout(refreshTheSwitch);
    }
  };
  app.extensionManager.workflow.$subscribe(() => setTimeout(refresh));
  api.addEventListener("status", refreshTheSwitch); // it comes when a job is queued, and when it is in the history
}

app.registerExtension({
  name: "TiledVideoVAE.results",
  setup() {
    noteEachRun();
    followRuns();
    followTheOpenWorkflow();
    refreshTheSwitch();
  },
  nodeCreated(node) {
    if (node.comfyClass === SWITCH) setTimeout(refreshTheSwitch);
  },
});
