// Shows each node's result on the node. Results belong to the workflow that was run, and are never saved with it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WIDGET = "tiled_video_vae_plan";
const SWITCH = "TileEveryVideoVAE";
// Dark on amber reads the same on every theme and on every colour of node.
const WARNING_TEXT = "#1c1300";
const WARNING_BACKGROUND = "#ffd27a";
const WARNING_STYLE = `color: ${WARNING_TEXT}; background: ${WARNING_BACKGROUND}; padding: 1px 4px; margin-bottom: 2px`;
const BADGE_LETTERS = 60; // a badge is one line
const MARGIN_PX = 24; // the host's, around a widget

const owners = new Map(); // a run's id: its workflow
const results = new WeakMap(); // a workflow: by execution id, the node's type and its report
const badges = new WeakMap(); // a subgraph's node: its badge
let queueing = Promise.resolve(); // a run's first events can overtake the answer that gives its id

const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;

function resultsOf(workflow) {
  if (!results.has(workflow)) results.set(workflow, new Map());
  return results.get(workflow);
}

function element(tag, text, style = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  made.style.cssText = style;
  return made;
}

function addWidget(node) {
  const box = element("div", "", "font: 12px/1.35 sans-serif; color: var(--input-text); white-space: pre-wrap");
  const content = box.appendChild(element("div", "", "overflow-wrap: anywhere"));
  let height = 0;
  box.className = WIDGET;
  const size = () => height + MARGIN_PX;
  const widget = node.addDOMWidget(WIDGET, WIDGET, box, { serialize: false, getMinHeight: size, getMaxHeight: size });
  widget.serialize = false;
  new ResizeObserver(() => {
    height = content.offsetHeight || height; // 0 while it is out of sight
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    node.setDirtyCanvas(true, true);
  }).observe(content);
  return widget;
}

// A report has `warnings` and `lines`, which are lists, `details`, which is folded away, and perhaps a saved `file`.
function show(node, report) {
  const widget = node.widgets?.find((each) => each.name === WIDGET) ?? (report && addWidget(node));
  const shown = JSON.stringify(report);
  if (!widget || widget.shown === shown) return;
  widget.shown = shown;
  const { warnings = [], lines = [], details = "", file } = report ?? {};
  const rows = warnings.map((text) => element("div", `Warning: ${text}`, WARNING_STYLE));
  rows.push(...lines.map((line) => element("div", line)));
  if (file) rows.push(downloadLink(file));
  if (details) {
    rows.push(element("details", details, "font-size: 11px; opacity: 0.8"));
    rows.at(-1).prepend(element("summary", "Details", "cursor: pointer"));
  }
  widget.element.firstChild.replaceChildren(...rows);
}

function downloadLink({ filename, subfolder, type }) {
  const link = element("a", "Download", "display: block; color: inherit; text-decoration: underline");
  link.href = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
  link.download = filename;
  return link;
}

// A subgraph's node takes no widget but those of its inputs, so it gets a badge with the first warning from inside it.
function showWarningsInside(node, id, found) {
  const warnings = [...nodesIn(node.subgraph, `${id}:`)].flatMap(([innerId, inner]) => {
    const title = inner.type === SWITCH ? "" : `${inner.title}: `; // a switch's warnings name their nodes
    return (reportOf(inner, innerId, found)?.warnings ?? []).map((text) => title + text);
  });
  const count = warnings.length === 1 ? "Warning" : `${warnings.length} warnings`;
  let text = warnings.length ? `${count} inside. ${warnings[0]}` : undefined;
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

function refresh() {
  if (!activeWorkflow()) return;
  const found = resultsOf(activeWorkflow());
  for (const [id, node] of nodesIn(app.graph)) {
    if (node.subgraph) showWarningsInside(node, id, found);
    else show(node, reportOf(node, id, found));
  }
}

// `change` gets the results of the run's workflow, and the types of its nodes.
function on(event, change) {
  api.addEventListener(event, async ({ detail }) => {
    await queueing;
    const { workflow, types } = owners.get(detail.prompt_id) ?? runOf(activeWorkflow());
    change(detail, resultsOf(workflow), types);
    refresh();
  });
}

function runOf(workflow) {
  return { workflow, types: new Map([...nodesIn(app.graph)].map(([id, node]) => [id, node.type])) };
}

function followRuns() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...given) {
    const run = runOf(activeWorkflow());
    const answer = queuePrompt.apply(this, given);
    const noted = answer.then((queued) => owners.set(queued.prompt_id, run), () => {});
    queueing = Promise.all([queueing, noted]);
    return answer;
  };
  on("execution_cached", ({ nodes }, found) => {
    for (const id of [...found.keys()]) if (!nodes.includes(id)) found.delete(id);
  });
  on("executed", ({ node, display_node, output }, found, types) => {
    const id = String(display_node ?? node);
    if (!output?.tiled_video_vae) return;
    const file = output.videos?.length === 1 ? output.videos[0] : undefined;
    found.set(id, { type: types.get(id), report: { ...JSON.parse(output.tiled_video_vae.at(-1)), file } });
  });
  on("tiled_video_vae.report", ({ node, report }, found, types) => {
    found.set(node, { type: types.get(node), report: { ...found.get(node)?.report, ...report } });
  });
  for (const end of ["execution_success", "execution_error", "execution_interrupted"])
    on(end, ({ prompt_id }) => owners.delete(prompt_id));
}

app.registerExtension({
  name: "TiledVideoVAE.results",
  setup() {
    followRuns();
    app.extensionManager.workflow.$subscribe(() => setTimeout(refresh));
  },
  afterConfigureGraph() {
    setTimeout(refresh);
  },
});
