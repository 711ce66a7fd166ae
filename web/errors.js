// The editor puts an error's class before its message. For ours, the pack's name takes that place.
import { api } from "../../scripts/api.js";

api.addEventListener(
  "execution_error",
  ({ detail }) => {
    if (detail.exception_type?.startsWith("tiled_video_vae.")) detail.exception_type = "Tiled Video VAE";
  },
  { capture: true }, // so that it runs before the editor's own
);
