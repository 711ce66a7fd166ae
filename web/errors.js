// The editor puts an error's class before its message, and shows three lines. For ours, the cause takes that place.
import { api } from "../../scripts/api.js";

api.addEventListener(
  "execution_error",
  ({ detail }) => {
    const [, cause, remedy] = detail.exception_message?.match(/^(.*?)\.\s(.*)$/s) ?? [];
    if (remedy && detail.exception_type?.startsWith("tiled_video_vae."))
      Object.assign(detail, { exception_type: cause, exception_message: remedy.trim() });
  },
  { capture: true }, // so that it runs before the editor's own
);
