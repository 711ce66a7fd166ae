// The editor takes a number's decimals from its step, so the schemas' steps are fine. Its arrows move by these instead.
import { app } from "../../scripts/app.js";
import { isOurs } from "./panel.js";

const STEPS = { memory_gib: 0.25, host_gib: 1, frame_rate: 1, decode_timestep: 0.005, decode_noise_scale: 0.005 };

app.registerExtension({
  name: "TiledVideoVAE.steps",
  nodeCreated(node) {
    if (!isOurs(node)) return;
    for (const widget of node.widgets ?? []) if (widget.name in STEPS) widget.options.step2 = STEPS[widget.name];
  },
});
