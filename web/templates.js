// The server lists a pack's templates in whatever order the disk has them. This sorts ours by their numbers.
import { api } from "../../scripts/api.js";

const getWorkflowTemplates = api.getWorkflowTemplates;
api.getWorkflowTemplates = async function (...given) {
  const byPack = await getWorkflowTemplates.apply(this, given);
  const ours = Object.values(byPack).find((names) => names.includes("0_one_switch"));
  ours?.sort((a, b) => parseInt(a) - parseInt(b));
  return byPack;
};
