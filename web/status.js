// Shows under each WanSprint node what it did. The text is never saved with the workflow.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const boxes = new WeakMap();

function addStatusBox(node) {
  const box = document.createElement("div");
  box.className = "wansprint-status";
  Object.assign(box.style, {
    color: "var(--descrip-text, #999)",
    font: "12px/1.35 sans-serif",
    whiteSpace: "pre-wrap",
    overflowWrap: "anywhere",
    overflowY: "auto",
    userSelect: "text",
  });
  const widget = node.addDOMWidget("status", "wansprint-status", box, { serialize: false, getMinHeight: () => 90 });
  widget.serialize = false;
  boxes.set(node, box);
}

// Inside a subgraph, an id is the path to the node: "12:7".
function findNode(id) {
  let graph = app.rootGraph ?? app.graph;
  let node;
  for (const part of String(id).split(":")) {
    node = graph?.getNodeById(part);
    graph = node?.subgraph;
  }
  return node;
}

app.registerExtension({
  name: "WanSprint.status",
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("WanSprint")) addStatusBox(node);
  },
  setup() {
    api.addEventListener("wansprint.status", ({ detail }) => {
      const box = boxes.get(findNode(detail.node));
      if (box) box.textContent = detail.text;
    });
  },
});
