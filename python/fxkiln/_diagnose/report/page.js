"use strict";
// The address holds the view, so that links and the back button work:
// #kernels/KERNEL/NODE, #fusions, #ir/STAGE/LINE and #source/FILE/LINE.
// Text from the graph is only ever appended as text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { kernels, nodes, stages, files, timing } = data;
const LINE_HEIGHT = 18;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "text", "title"]);

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS(SVG_NAMESPACE, tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child !== false && child != null) element.append(child);
  return element;
}
const link = (address, ...text) => make("a", { href: `#${address.join("/")}` }, ...text);
const cell = (kind, ...content) => make("td", { class: kind }, ...content);

function scaled(value, step, units) {
  let unit = 0;
  for (; value >= step - 0.5 && unit < units.length - 1; unit++) value /= step;
  return `${value >= 100 ? value.toFixed(0) : +value.toPrecision(3)} ${units[unit]}`;
}
const time = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);
const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB"]);
const flops = (count) => scaled(count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const percent = (share) => `${(share * 100).toFixed(share < 0.1 ? 1 : 0)}%`;
const sum = (items, key) => items.reduce((total, item) => total + (item[key] ?? 0), 0);

const perCall = kernels.filter((kernel) => !kernel.atLoad);
const totalSeconds = sum(perCall, "seconds");
const kernelsByName = new Map();
const nodesByLine = new Map();
const sourceLine = (node) => files[node.file]?.lines[node.line - 1]?.trim() ?? "";
nodes.forEach((node, number) => {
  Object.assign(node, { number, kernels: [] });
  node.words = [node.name, node.op, node.type, node.place, node.model].join("\n").toLowerCase();
  if (node.file != null && !nodesByLine.has(`${node.file}:${node.line}`)) {
    nodesByLine.set(`${node.file}:${node.line}`, node);
  }
});
kernels.forEach((kernel, number) => {
  kernel.number = number;
  kernel.nodes = kernel.nodes.map((node) => nodes[node]);
  for (const node of kernel.nodes) node.kernels.push(kernel);
  kernel.words = [kernel.name, kernel.kind, ...kernel.nodes.map((node) => node.words)].join("\n").toLowerCase();
  if (!kernelsByName.has(kernel.name)) kernelsByName.set(kernel.name, kernel);
});
const torchStages = stages.filter((stage) => stage.lines && !stage.isLoops && Object.keys(stage.nodes).length);
for (const stage of torchStages) {
  stage.lineOf = new Map(Object.entries(stage.nodes).map(([line, node]) => [node, +line + 1]));
}

const query = () => byId("search").value.trim().toLowerCase();
const found = (count, total, noun) => (byId("matches").value = query() ? `${count} of ${total} ${noun}` : "");
const sourceLink = (item) => (item.file == null ? item.place : link(["source", item.file, item.line], item.place));

function nodeLink(node) {
  const kernel = node.kernels.at(-1);
  return kernel ? link(["kernels", kernel.number, node.number], node.name) : node.name;
}

// Kernels.

const timed = (format) => (kernel) => (kernel.seconds == null ? "" : format(kernel));
const MOVEMENT = /view|reshape|permute|transpose|\bt\b|expand|squeeze|select|slice|clone|convert|_to_copy|getitem/;
const headline = (kernel) => kernel.nodes.toSorted((a, b) => MOVEMENT.test(a.op) - MOVEMENT.test(b.op));
const COLUMNS = [
  { title: "#", key: (k) => -k.number, show: (k) => `${k.number}` },
  { title: "Kernel", kind: "", show: (k) => link(["kernels", k.number], k.name) },
  timing && { title: "Time", key: (k) => k.seconds ?? -1, show: (k) => (k.atLoad ? "at load" : time(k.seconds)) },
  timing && { title: "Of call", key: (k) => k.seconds ?? -1, show: timed((k) => percent(k.seconds / totalSeconds)) },
  timing && {
    title: "Of peak",
    key: (k) => k.peak ?? -1,
    show: timed((k) => `${percent(k.peak)} ${k.flops ? "FMA" : "mem"}`),
  },
  !timing && { title: "Runs", kind: "", show: (k) => (k.atLoad ? "at load" : "each call") },
  !timing && { title: "Arithmetic", key: (k) => k.flops, show: (k) => (k.flops ? flops(k.flops) : "") },
  { title: "Moves", key: (k) => k.bytes, show: (k) => bytes(k.bytes) },
  { title: "Nodes", kind: "operations", show: (k) => headline(k).map((node) => node.name).join(" ") },
].filter(Boolean);
const order = { column: COLUMNS[timing ? 2 : 0], sign: 1 };

function kernelTable(shown) {
  const header = COLUMNS.map((column) => {
    const sort = () => {
      Object.assign(order, { column, sign: order.column === column ? -order.sign : 1 });
      render(true);
    };
    const descends = order.sign > 0 !== (column === COLUMNS[0]);
    return make(
      "th",
      { class: column.kind ?? "number", "aria-sort": order.column === column && (descends ? "descending" : "ascending") },
      column.key ? make("button", { onclick: sort }, column.title) : column.title,
    );
  });
  const sorted = shown.toSorted((a, b) => order.sign * (order.column.key(b) - order.column.key(a)));
  const rows = sorted.map((kernel) =>
    make(
      "tr",
      { id: `kernel-${kernel.number}`, onclick: () => (location.hash = `kernels/${kernel.number}`) },
      COLUMNS.map((column) => cell(column.kind ?? "number", column.show(kernel))),
    ),
  );
  return make("table", {}, make("thead", {}, make("tr", {}, header)), make("tbody", {}, rows));
}

function roofline(shown, chosen) {
  const isPlotted = (kernel) => kernel.seconds > 0 && kernel.flops > 0 && kernel.bytes > 0;
  const all = kernels.filter(isPlotted);
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const rate = (kernel) => kernel.flops / kernel.seconds;
  const ridge = timing.flops / timing.bytes;
  const decades = (values) => [
    Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b)))),
    Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)))),
  ];
  const [left, right] = decades([ridge / 3, ridge * 3, ...all.map(intensity)]);
  const [bottom, top] = decades([timing.flops * 1.2, timing.bytes * 10 ** left, ...all.map(rate)]);
  const x = (value) => 56 + ((Math.log10(value) - left) / (right - left)) * 560;
  const y = (value) => 206 - ((Math.log10(value) - bottom) / (top - bottom)) * 190;
  const label = (atX, atY, anchor, text) => make("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const plot = make("svg", { id: "roofline", viewBox: "0 0 640 244", role: "img", "aria-label": "Roofline plot" });
  for (let power = left; power <= right; power++) {
    const at = x(10 ** power);
    plot.append(make("line", { class: "grid", x1: at, x2: at, y1: 16, y2: 206 }));
    plot.append(label(at, 220, "middle", `${+(10 ** power).toPrecision(1)}`));
  }
  for (let power = bottom; power <= top; power++) {
    const at = y(10 ** power);
    plot.append(make("line", { class: "grid", x1: 56, x2: 616, y1: at, y2: at }));
    plot.append(label(50, at + 4, "end", `${+(10 ** (power - 9)).toPrecision(1)}`));
  }
  const roof = [[10 ** left, timing.bytes * 10 ** left], [ridge, timing.flops], [10 ** right, timing.flops]];
  plot.append(
    make("polyline", { class: "roof", points: roof.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }),
    label(612, y(timing.flops) - 5, "end", `FMA peak ${flops(timing.flops)}/s`),
    label(x(ridge) - 12, y(timing.flops) - 5, "end", `memory ${bytes(timing.bytes)}/s`),
    label(336, 237, "middle", "FLOP per byte moved"),
    make("text", { transform: "translate(14 111) rotate(-90)", "text-anchor": "middle" }, "GFLOP/s"),
  );
  const longest = all.reduce((most, kernel) => Math.max(most, kernel.seconds), 0);
  const lastIfChosen = (a, b) => (a === chosen) - (b === chosen) || b.seconds - a.seconds;
  for (const kernel of shown.filter(isPlotted).sort(lastIfChosen)) {
    const attributes = {
      cx: x(intensity(kernel)),
      cy: y(rate(kernel)),
      r: 2.5 + 5 * Math.sqrt(kernel.seconds / longest),
      class: kernel === chosen && "chosen",
      onclick: () => (location.hash = `kernels/${kernel.number}`),
    };
    plot.append(make("circle", attributes, make("title", {}, `${kernel.name}: ${time(kernel.seconds)}`)));
  }
  const rest = percent(1 - sum(all, "seconds") / totalSeconds);
  const caption = `A circle is a kernel with a matrix product. The others take ${rest} of the time.`;
  return [make("h2", {}, "Roofline"), plot, make("p", { class: "faint" }, caption)];
}

function totalsByKind(shown) {
  const groups = [...Map.groupBy(shown.filter((kernel) => !kernel.atLoad), (kernel) => kernel.kind)];
  const weight = ([, group]) => sum(group, timing ? "seconds" : "bytes");
  const titles = ["Launches", ...(timing ? ["Time", "Of call"] : []), "Arithmetic", "Moves"];
  const rows = groups.sort((a, b) => weight(b) - weight(a)).map(([kind, group]) => {
    const seconds = sum(group, "seconds");
    const times = timing ? [time(seconds), percent(seconds / totalSeconds)] : [];
    const figures = [`${group.length}`, ...times, sum(group, "flops") ? flops(sum(group, "flops")) : "", bytes(sum(group, "bytes"))];
    return make("tr", {}, cell("", kind), figures.map((figure) => cell("number", figure)));
  });
  const header = make("tr", {}, make("th", {}, "Kind"), titles.map((title) => make("th", { class: "number" }, title)));
  return [make("h2", {}, "By kind"), make("table", {}, header, rows), make("p", { class: "faint" }, "Select a kernel to see its nodes.")];
}

function kernelDetail(kernel, chosenNode) {
  const last = stages.length - 1;
  const definition = stages[last]?.lines?.findIndex((line) => line.includes(`func.func @${kernel.name}(`)) ?? -1;
  const figures = [
    kernel.kind,
    kernel.atLoad && "runs once, at load",
    kernel.seconds != null && time(kernel.seconds),
    kernel.flops && flops(kernel.flops),
    `${bytes(kernel.bytes)} moved`,
    kernel.seconds != null && `${percent(kernel.peak)} of ${kernel.flops ? "the FMA peak" : "the memory bandwidth"}`,
  ];
  const rows = kernel.nodes.map((node, position) => {
    const isNewLine = node.model && node.model !== kernel.nodes[position - 1]?.model;
    const stage = torchStages.findLast((each) => each.lineOf.has(node.number));
    const others = node.kernels.filter((other) => other !== kernel);
    const isMarked = node === chosenNode || (query() && node.words.includes(query()));
    return make(
      "tr",
      { class: isMarked && "chosen" },
      cell(
        "",
        isNewLine && make("div", { class: "faint", title: node.model }, node.model.replace(/^\S*\//, "")),
        make("code", { title: sourceLine(node) }, make("b", {}, node.name), ` = ${node.op} `),
        make("code", { class: "faint" }, node.type),
        others.length > 0 &&
          make("div", { class: "faint" }, "also in", others.map((other) => [" ", link(["kernels", other.number, node.number], `#${other.number}`)])),
      ),
      cell("links", sourceLink(node)),
      cell("links", stage && link(["ir", stages.indexOf(stage), stage.lineOf.get(node.number)], "IR")),
    );
  });
  return [
    make("h2", {}, `#${kernel.number} ${kernel.name}`),
    make("p", {}, figures.filter(Boolean).join(" · "), definition >= 0 && [" · ", link(["ir", last, definition + 1], "its code")]),
    make("table", { id: "nodes" }, rows),
  ];
}

function kernelsView(view, [number, node], rebuild) {
  const shown = kernels.filter((kernel) => kernel.words.includes(query()));
  const chosen = kernels[number];
  found(shown.length, kernels.length, "kernels");
  if (rebuild || !byId("kernels")) {
    view.replaceChildren(make("div", { id: "kernels", class: "pane" }, kernelTable(shown)), make("div", { id: "detail" }));
  }
  byId("kernels").querySelector(".chosen")?.classList.remove("chosen");
  byId(`kernel-${number}`)?.classList.add("chosen");
  byId(`kernel-${number}`)?.scrollIntoView({ block: "nearest" });
  const parts = [timing && roofline(shown, chosen), chosen ? kernelDetail(chosen, nodes[node]) : totalsByKind(shown)];
  byId("detail").replaceWith(make("div", { id: "detail", class: "pane" }, parts));
  if (node != null) byId("detail").querySelector("tr.chosen")?.scrollIntoView({ block: "nearest" });
}

// Fusions.

function fusionsView(view) {
  const nodeOf = (entry) => nodesByLine.get(`${entry.file}:${entry.line}`);
  const words = (entry) => [entry.pass, entry.reason ? `declined ${entry.reason}` : `fused ${entry.rule}`, entry.place, nodeOf(entry)?.words];
  const shown = data.rewrites.filter((entry) => words(entry).join("\n").toLowerCase().includes(query()));
  found(shown.length, data.rewrites.length, "rewrites");
  const rows = shown.map((entry) =>
    make(
      "tr",
      {},
      cell(entry.reason ? "declined" : "", entry.reason ? "declined" : "fused"),
      cell("", entry.pass),
      cell("", entry.reason ?? entry.rule),
      cell("", nodeOf(entry) && nodeLink(nodeOf(entry))),
      cell("", sourceLink(entry)),
    ),
  );
  const header = make("tr", {}, ["Outcome", "Pass", "Rule or reason", "Node", "Source"].map((title) => make("th", {}, title)));
  const passes = data.passes.map((each) => make("tr", {}, cell("", each.name), cell("", each.did)));
  const counts = make("table", { id: "passes" }, make("tr", {}, make("th", {}, "Pass"), make("th", {}, "What it did")), passes);
  view.replaceChildren(make("div", { id: "fusions", class: "pane" }, make("table", {}, header, rows)), make("div", { class: "pane" }, counts));
}

// IR and source. Only the lines in sight are in the document.

function linesView(view, tab, sheets, [number, line], ownerOf) {
  const current = sheets[number]?.lines ? +number : 0;
  const { lines } = sheets[current];
  const matches = (index) => `${lines[index]}\n${ownerOf(current, index).name ?? ""}`.toLowerCase().includes(query());
  const all = [...lines.keys()];
  const shown = query() ? all.filter(matches) : all;
  found(shown.length, lines.length, "lines");
  const choices = sheets.map((sheet, index) =>
    sheet.lines
      ? make("a", { href: `#${tab}/${index}`, "aria-current": index === current && "true" }, sheet.name)
      : make("span", { class: "faint" }, `${sheet.name} (no change)`),
  );
  const sheet = make("div", { class: "sheet", style: `height: ${shown.length * LINE_HEIGHT}px` });
  const pane = make("div", { id: "lines", class: "pane" }, sheet);
  const row = (index, position) =>
    make(
      "div",
      { class: index + 1 === +line ? "line chosen" : "line", style: `top: ${position * LINE_HEIGHT}px` },
      make("a", { class: "gutter", href: `#${tab}/${current}/${index + 1}` }, `${index + 1}`),
      make("span", { class: "owner" }, ownerOf(current, index).link?.()),
      lines[index],
    );
  pane.onscroll = () => {
    const first = Math.max(Math.floor(pane.scrollTop / LINE_HEIGHT) - 20, 0);
    const inSight = shown.slice(first, first + Math.ceil(screen.height / LINE_HEIGHT) + 100);
    sheet.replaceChildren(...inSight.map((index, offset) => row(index, first + offset)));
  };
  view.replaceChildren(make("div", { class: "pane choices" }, choices), pane);
  pane.scrollTop = shown.indexOf(line - 1) * LINE_HEIGHT - pane.clientHeight / 3;
  pane.onscroll();
}

function ownerInIr(stage, index) {
  const node = nodes[stages[stage].nodes[index]];
  if (node) {
    return { name: node.name, link: () => (node.file == null ? nodeLink(node) : link(["source", node.file, node.line], node.name)) };
  }
  const kernel = kernelsByName.get(/(?:func\.func |::)@(\w+)/.exec(stages[stage].lines[index])?.[1]);
  return kernel ? { link: () => link(["kernels", kernel.number], kernel.name) } : {};
}

function ownerInSource(file, index) {
  const node = nodesByLine.get(`${file}:${index + 1}`);
  const kernel = node?.kernels.at(-1);
  return kernel ? { name: kernel.name, link: () => link(["kernels", kernel.number, node.number], kernel.name) } : {};
}

// The frame.

const TABS = new Map(
  [
    ["kernels", "Kernels", kernelsView],
    ["fusions", "Fusions", fusionsView],
    stages.length && ["ir", "IR", (view, at) => linesView(view, "ir", stages, at, ownerInIr)],
    files.length && ["source", "Source", (view, at) => linesView(view, "source", files, at, ownerInSource)],
  ]
    .filter(Boolean)
    .map(([name, title, show]) => [name, { title, show }]),
);

function render(rebuild) {
  const [asked, ...at] = location.hash.slice(1).split("/");
  const current = TABS.has(asked) ? asked : "kernels";
  const tabs = [...TABS].map(([name, { title }]) => make("a", { href: `#${name}`, "aria-current": name === current && "page" }, title));
  byId("tabs").replaceChildren(...tabs);
  TABS.get(current).show(byId("view"), at.map(Number), rebuild);
}

function summarise() {
  document.title = `${data.title} – fxkiln report`;
  byId("title").append(data.title);
  const declined = data.rewrites.filter((entry) => entry.reason).length;
  const facts = [
    ["Target", data.target],
    timing && ["Call", time(timing.call)],
    timing && ["Of FMA peak", percent(sum(perCall, "flops") / timing.call / timing.flops)],
    ["Nodes", `${nodes.length}`],
    ["Kernel launches", `${perCall.length}, and ${kernels.length - perCall.length} at load`],
    ["Arithmetic", flops(sum(perCall, "flops"))],
    ["Moved", bytes(sum(perCall, "bytes"))],
    ["Workspace", bytes(data.workspace)],
    ["Fusions", `${data.rewrites.length - declined} made, ${declined} declined`],
  ];
  for (const [term, value] of facts.filter(Boolean)) {
    byId("summary").append(make("div", {}, make("dt", {}, term), make("dd", {}, value)));
  }
  const notes = byId("notes");
  Object.assign(notes, { hidden: !data.notes.length, open: data.notes.length <= 2 });
  notes.querySelector("summary").append(`Notes (${data.notes.length})`);
  notes.querySelector("ul").append(...data.notes.map((note) => make("li", {}, note)));
}

summarise();
render(true);
byId("search").oninput = () => render(true);
window.onhashchange = () => {
  // A link to a line or to another tab is followed to see its surroundings, which a search would hide.
  const [tab, number, line] = location.hash.slice(1).split("/");
  const isInSight = tab === "kernels" ? number == null || byId(`kernel-${number}`) : line == null;
  if (!isInSight) byId("search").value = "";
  render(!isInSight);
};
window.onkeydown = (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").select();
  }
};
