// Gives our examples titles in the template browser, and opens each at a view that it stores, since the browser zooms
// out too far for text to be drawn.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

// The cards come in this order.
const TITLES = {
  wan22_i2v_4step: "Image to video in 4 steps",
  wan22_t2v_4step: "Text to video in 4 steps",
  wan22_flf2v_4step: "First and last frame",
  wan22_i2v_20step: "Image to video in 20 steps",
  wan22_i2v_long: "15 seconds in three parts",
  wan22_i2v_12gb: "On a 12 GB card",
  wan22_i2v_lightx2v: "With Fuse Lightx2v",
  wan22_5b: "The smaller 5B model",
  wan22_i2v_stock_vs_wansprint: "Stock beside WanSprint",
  wan22_i2v_separate_nodes: "Each setting on its own node",
  wan22_bake: "Bake LoRAs into the model",
  wan22_profile: "Where the time goes",
};
const NAMES = new Map(Object.entries(TITLES).map(([name, title]) => [title, name]));
// The pack's folder may have any name.
const PACK = decodeURIComponent(import.meta.url.split("/").at(-2));
const FOLDER = `/workflow_templates/${PACK}/`;

let view = null;

// A pack's card shows the name that the server lists, and takes its files from that name. So the list gets the titles,
// and the files' addresses get the names back.
function listByTitle() {
  const { getWorkflowTemplates, apiURL } = api;
  api.getWorkflowTemplates = async function (...args) {
    const packs = await getWorkflowTemplates.apply(this, args);
    return PACK in packs ? { ...packs, [PACK]: [...NAMES.keys()] } : packs;
  };
  api.apiURL = function (route, ...rest) {
    const title = route.startsWith(FOLDER) && route.slice(FOLDER.length).split(".")[0];
    return apiURL.call(this, NAMES.has(title) ? route.replace(title, NAMES.get(title)) : route, ...rest);
  };
}

app.registerExtension({
  name: "WanSprint.examples",
  init: listByTitle,
  beforeConfigureGraph({ extra }) {
    view = extra?.wansprint_view;
    delete extra?.wansprint_view; // The user's own copy opens where they left it.
  },
  afterConfigureGraph() {
    if (view) Object.assign(app.canvas.ds, { scale: view.scale, offset: [...view.offset] });
  },
});
