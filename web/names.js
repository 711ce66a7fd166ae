// The editor fills in %date:yyyy-MM-dd% and %Node.widget% only for a fixed list of stock saving nodes. This adds ours.
import { app } from "../../scripts/app.js";
import { isOurs } from "./panel.js";

app.registerExtension({
  name: "TiledVideoVAE.names",
  nodeCreated(node) {
    if (!isOurs(node)) return;
    const widget = node.widgets?.find((each) => each.name === "filename_prefix");
    if (widget) widget.serializeValue = () => window.comfyAPI.utils.applyTextReplacements(app, widget.value);
  },
});
