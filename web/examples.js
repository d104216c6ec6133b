// The template browser zooms out until all of a workflow fits, and no text is drawn that small. Ours name a view.
import { app } from "../../scripts/app.js";

let view = null;

app.registerExtension({
  name: "WanSprint.examples",
  beforeConfigureGraph({ extra }) {
    view = extra?.wansprint_view;
    delete extra?.wansprint_view; // the user's own copy opens where they left it
  },
  afterConfigureGraph() {
    if (view) Object.assign(app.canvas.ds, { scale: view.scale, offset: [...view.offset] });
  },
});
