// The editor keeps a node's last live preview, and shows that in place of the node's video. This clears it.
import { app } from "../../scripts/app.js";

function clearPreview(node) {
  delete app.nodePreviewImages[node.graph.isRootGraph ? node.id : `${node.graph.id}:${node.id}`];
  node.imgs = undefined;
  const picture = node.widgets.find((each) => each.name === "$$canvas-image-preview");
  if (picture) node.removeWidget(picture);
}

app.registerExtension({
  name: "TiledVideoVAE.player",
  nodeCreated(node) {
    if (node.comfyClass !== "TiledDecodeToVideo") return;
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      if (output?.animated) clearPreview(this);
      return onExecuted?.call(this, output);
    };
  },
});
