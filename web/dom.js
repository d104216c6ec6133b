// What the boxes and the panel are built from. Text only ever goes in as text.
import { app } from "../../scripts/app.js";

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Three digits, as on the server.
export function figure(value) {
  if (!value) return "–";
  return value.toFixed(value >= 100 ? 0 : value >= 10 ? 1 : value >= 1 ? 2 : 3);
}

export function rootGraph() {
  return app.rootGraph ?? app.graph;
}

// Inside a subgraph, an id is the path to the node: "12:7".
export function findNode(id) {
  let graph = rootGraph();
  let node;
  for (const part of String(id).split(":")) {
    node = graph?.getNodeById(part);
    graph = node?.subgraph;
  }
  return node;
}

document.head.append(element("link", { rel: "stylesheet", href: new URL("wansprint.css", import.meta.url).href }));
