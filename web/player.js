// The editor's player is a widget, and would be posted as an input of its node, which ComfyUI would then run again.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "TiledVideoVAE.player",
  nodeCreated(node) {
    if (node.comfyClass !== "TiledDecodeToVideo") return;
    const addDOMWidget = node.addDOMWidget;
    node.addDOMWidget = function (name, type, element, options) {
      return addDOMWidget.call(this, name, type, element, { ...options, serialize: false });
    };
  },
});
