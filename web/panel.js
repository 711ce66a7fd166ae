// The panel in which one of this pack's nodes shows its result. Other nodes get none, so that they keep their size.
import { api } from "../../scripts/api.js";

const WIDGET = "tiled_video_vae_plan";
// Dark on amber reads the same on every theme and on every colour of node.
export const WARNING_TEXT = "#1c1300";
export const WARNING_BACKGROUND = "#ffd27a";
const WARNING_STYLE = `color: ${WARNING_TEXT}; background: ${WARNING_BACKGROUND}; padding: 1px 4px; margin-bottom: 2px`;
const BUTTON_STYLE = "display: block; width: 100%; margin: 4px 0; padding: 6px; font: inherit; cursor: pointer";
const FRAME_STYLE = "display: block; width: 100%; height: 180px; object-fit: contain";
const MARGIN_PX = 24; // the host's, around a widget

export const isOurs = (node) => node.constructor.nodeData?.category === "latent/tiled video VAE";

function element(tag, text, style = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  made.style.cssText = style;
  return made;
}

function addWidget(node) {
  const box = element("div", "", "font: 12px/1.35 sans-serif; color: var(--input-text); white-space: pre-wrap");
  const content = box.appendChild(element("div", "", "overflow-wrap: anywhere"));
  let contentHeight = 0;
  let ownHeight = node.size[1]; // the node's, as the user left it
  let givenHeight = ownHeight;
  box.className = WIDGET;
  const size = () => contentHeight + MARGIN_PX;
  const widget = node.addDOMWidget(WIDGET, WIDGET, box, { serialize: false, getMinHeight: size, getMaxHeight: size });
  widget.serialize = false;
  new ResizeObserver(() => {
    // Nodes 2.0 keeps sizes by id, so a node of a workflow that has been left would resize one of the open workflow.
    if (!box.isConnected || node.graph?.getNodeById(node.id) !== node) return;
    contentHeight = content.offsetHeight || contentHeight; // 0 while it is out of sight
    if (node.size[1] !== givenHeight) ownHeight = node.size[1];
    node.setSize([node.size[0], Math.max(ownHeight, node.computeSize()[1])]);
    givenHeight = node.size[1];
    node.setDirtyCanvas(true, true);
  }).observe(content);
  return widget;
}

// A report has `warnings` and `lines`, which are lists, and `details`, which is folded away. It may have a saved
// `file`, the URL of the latest `frame`, and a `button` with a `text` and an `onClick`.
export function showPanel(node, report) {
  const widget = node.widgets?.find((each) => each.name === WIDGET) ?? (report && addWidget(node));
  const shown = JSON.stringify(report);
  if (!widget || widget.shown === shown) return;
  widget.shown = shown;
  const { warnings = [], lines = [], details = "", file, frame, button } = report ?? {};
  const rows = warnings.map((text) => element("div", `Warning: ${text}`, WARNING_STYLE));
  rows.push(...lines.map((line) => element("div", line)));
  if (button) rows.push(Object.assign(element("button", button.text, BUTTON_STYLE), { onclick: button.onClick }));
  if (frame) rows.push(Object.assign(element("img", "", FRAME_STYLE), { src: frame }));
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
