// The setting that does what Tile Every Video VAE does, for every run. The server reads it when a job is posted.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { noteThatTheSettingChanged } from "./failed_run.js";

app.registerExtension({
  name: "TiledVideoVAE.switch",
  settings: [
    {
      id: "TiledVideoVAE.TileEveryRun",
      category: ["Tiled Video VAE", "Every run", "Tile"],
      name: "Tile every video VAE in every run",
      tooltip: "This does what the node Tile Every Video VAE does, for every job on this server, API jobs included.",
      type: "boolean",
      defaultValue: false,
      onChange: (isOn, wasOn) => isOn && wasOn === false && noteThatTheSettingChanged(),
    },
  ],
  setup() {
    api.addEventListener("tiled_video_vae.failure", ({ detail }) =>
      app.extensionManager.toast.add({ severity: "warn", summary: "Tiled Video VAE", detail: detail.text }),
    );
  },
});
