// Keeps a node's plan on the node after a run. The host's own progress text is removed when the run ends.
import { app } from "../../scripts/app.js";

const CATEGORY = "latent/tiled video VAE";
const WIDGET = "tiled_video_vae_plan";

function show(node, text) {
  let widget = node.widgets?.find((each) => each.name === WIDGET);
  if (!widget) {
    const box = document.createElement("pre");
    box.className = WIDGET;
    box.style.cssText = "margin: 0; overflow: auto; white-space: pre-wrap; font-size: 11px; color: var(--input-text)";
    widget = node.addDOMWidget(WIDGET, WIDGET, box, { serialize: false, getMinHeight: () => 48 });
    widget.serialize = false; // it stays out of saved workflows too
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  }
  widget.element.textContent = text;
  node.setDirtyCanvas(true, true);
}

app.registerExtension({
  name: "TiledVideoVAE.showPlan",
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (nodeData.category !== CATEGORY) return;
    const before = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      before?.apply(this, arguments);
      if (output?.text) show(this, output.text.join("\n"));
    };
  },
});
