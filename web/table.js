// Builds a table that sorts by the column whose head is clicked.
import { element, figure } from "./dom.js";

export const textColumn = (title, key) => ({ title, key, text: String, isText: true });
export const numberColumn = (title, key, text = figure) => ({ title, key, text });
export const shareColumn = {
  title: "Share",
  key: "share",
  text: (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`),
  isBar: true,
};

// `order` is { key, descending }. A click changes it, so the caller can keep it for the next table. Without a
// key, the rows stay as they are given. A row with an `onclick` has a button in its first cell.
export function sortableTable(columns, rows, order) {
  const body = element("tbody");
  const heads = columns.map((column) => {
    const onclick = () => {
      order.descending = order.key === column.key ? !order.descending : !column.isText;
      order.key = column.key;
      draw();
    };
    return element("th", { scope: "col" }, element("button", { type: "button", onclick }, column.title));
  });

  function draw() {
    const { key, descending } = order;
    const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b) : (a ?? -1) - (b ?? -1));
    const sorted = [...rows].sort((a, b) => compare(a[key], b[key]) * (descending ? -1 : 1));
    body.replaceChildren(...sorted.map((row) => tableRow(columns, row)));
    columns.forEach((column, place) => {
      heads[place].ariaSort = column.key !== key ? null : descending ? "descending" : "ascending";
    });
  }

  draw();
  return element("table", { className: "wansprint-table" }, element("thead", {}, element("tr", {}, ...heads)), body);
}

function tableRow(columns, row) {
  const cells = (row.failure ? columns.slice(0, 1) : columns).map((column) => {
    const text = column.text(row[column.key], row);
    const isButton = row.onclick && column === columns[0];
    const cell = element("td", {}, isButton ? element("button", { type: "button" }, text) : text);
    if (column.isBar) cell.style.setProperty("--share", `${100 * (row[column.key] ?? 0)}%`);
    return cell;
  });
  if (row.failure) cells.push(element("td", { colSpan: columns.length - 1, className: "warning" }, row.failure));
  return element("tr", { title: row.hint ?? "", onclick: row.onclick ?? null }, ...cells);
}
