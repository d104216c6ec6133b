// Builds the Profile node's table from the file that the node wrote.
import { element } from "./dom.js";
import { request } from "./server.js";
import { numberColumn, shareColumn, sortableTable, textColumn } from "./table.js";

const COLUMNS = [
  textColumn("Name", "name"),
  numberColumn("Median ms", "median_ms"),
  numberColumn("Spread ms", "spread_ms"),
  shareColumn,
  numberColumn("TFLOP/s", "tflops"),
  numberColumn("GB/s", "gbps"),
];

export async function profileView(file) {
  const response = await request(`/view?${new URLSearchParams(file)}`);
  if (!response.ok) throw new Error(`${file.subfolder}/${file.filename} is gone.`);
  const profile = await response.json();
  const largestFirst = (key) => [...new Set(profile.cells.map((cell) => cell[key]))].sort((a, b) => b - a);
  const { token_counts: counts, video_sizes: sizes } = profile.grid;
  const sizeOf = (count) => sizes[counts.indexOf(count)] ?? `${count.toLocaleString("en")} tokens`;
  const choices = {
    detail: choice("Detail", ["parts", "nodes"], (detail) => `By ${detail}`),
    tokens: choice("Size", largestFirst("tokens"), sizeOf),
    sms: choice("SMs", largestFirst("sms"), (count) => (count ? `${count} SMs` : "Whole device")),
  };
  const order = { key: "share", descending: true };
  const holder = element("div");
  const draw = () => holder.replaceChildren(sortableTable(COLUMNS, rowsOf(profile, choices), order));
  draw();
  const bar = element("div", { className: "wansprint-choices", onchange: draw }, ...Object.values(choices));
  return element("div", { className: "wansprint-profile" }, bar, holder);
}

function choice(ariaLabel, values, text) {
  return element("select", { ariaLabel }, ...values.map((value) => new Option(text(value), String(value))));
}

function rowsOf(profile, { detail, tokens, sms }) {
  const chosen = (row) => String(row.tokens) === tokens.value && String(row.sms) === sms.value;
  const cells = new Map(profile.cells.filter(chosen).map((cell) => [cell.name, cell]));
  const operations = profile.operations.map(({ name, nodes }) => ({ ...cells.get(name), nodes }));
  if (detail.value === "nodes") {
    return operations.map(({ nodes, ...cell }) => ({
      ...cell,
      name: nodes.length > 1 ? `${cell.name} (×${nodes.length})` : cell.name,
      hint: nodes.map((node) => node.name).join("\n"),
    }));
  }
  const failed = operations.flatMap(({ failure, nodes }) => (failure ? nodes.map(({ part }) => [part, failure]) : []));
  return [
    ...profile.parts.filter(chosen).map((row) => ({ ...row, name: row.part })),
    ...[...new Map(failed)].map(([name, failure]) => ({ name, failure })),
  ];
}
