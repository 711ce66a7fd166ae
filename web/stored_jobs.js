// Release 1.2.0 put hidden nodes into jobs, and so into the files that they saved. This takes them out of a job that is
// opened, as nodes/host/switch/posted_jobs.py does for one that is posted.
import { app } from "../../scripts/app.js";

const HIDDEN = ["TiledVideoVAEAdapter", "TiledVideoVAESummary"];

function withoutHiddenNodes(job) {
  const isHidden = (id) => HIDDEN.includes(job[id]?.class_type);
  const kept = Object.entries(job).filter(([id]) => !isHidden(id));
  for (const [, { inputs = {} }] of kept)
    for (const [name, value] of Object.entries(inputs))
      if (Array.isArray(value) && isHidden(value[0])) inputs[name] = job[value[0]].inputs.vae;
  return Object.fromEntries(kept);
}

app.registerExtension({
  name: "TiledVideoVAE.storedJobs",
  setup() {
    const loadApiJson = app.loadApiJson;
    app.loadApiJson = function (job, ...more) {
      return loadApiJson.call(this, withoutHiddenNodes(job), ...more);
    };
  },
});
