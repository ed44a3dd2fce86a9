// Users' text reaches the page only through textContent and fillText.
"use strict";

const PAGE_ROWS = 50;
const FLAGGED = 1, UNFAMILIAR = 2, REPAIRED = 4;
const byId = (id) => document.getElementById(id);
const packedBlocks = document.querySelectorAll("script.block");
const openedBlocks = new Map();

function unpack(script) {
  const text = atob(script.textContent), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function block(number) {
  if (!openedBlocks.has(number)) openedBlocks.set(number, unpack(packedBlocks[number]));
  return openedBlocks.get(number);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Offsets count code points, as Python does, and JavaScript's strings do not.
function highlighted(row, flagged) {
  const characters = Array.from(row.answer), shown = element("p", "answer");
  const culprit = flagged ? [row.culprit.start, row.culprit.end] : [];
  const edges = [0, characters.length, ...culprit, ...row.spans.flatMap((span) => span.slice(0, 2))];
  const cuts = [...new Set(edges)].sort((a, b) => a - b);
  cuts.slice(1).forEach((end, at) => {
    const start = cuts[at], text = characters.slice(start, end).join("");
    const span = row.spans.find(([from, to]) => from <= start && end <= to);
    const piece = span ? element("mark", culprit[0] <= start && end <= culprit[1] ? "culprit" : "", text) : text;
    if (span) piece.title = `Span score ${span[2].toFixed(2)}`;
    shown.append(piece);
  });
  return shown;
}

function heatMap(row) {
  const { blocks, starts, values, tokens_per_column: step } = row.grid;
  const bytes = atob(values), characters = Array.from(row.answer);
  const width = 16, height = Math.max(5, Math.round(96 / blocks)), left = 56, labels = 84;
  const canvas = element("canvas"), scale = window.devicePixelRatio || 1, floor = blocks * height + 4;
  const size = [left + starts.length * width + 4, floor + labels];
  [canvas.width, canvas.height] = size.map((length) => length * scale);
  canvas.style.width = `${size[0]}px`;
  const pen = canvas.getContext("2d"), style = getComputedStyle(document.body);
  const corner = (column, depth) => [left + column * width, floor - (depth + 1) * height];
  const word = (column) => characters.slice(starts[column], starts[column + 1]).join("").trim();
  const value = (column, depth) => bytes.charCodeAt(column * blocks + depth) / 255;
  let highest = 1 / 255;
  for (let at = 0; at < bytes.length; at++) highest = Math.max(highest, bytes.charCodeAt(at) / 255);

  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  pen.textAlign = "right";
  pen.textBaseline = "middle";
  starts.forEach((_, column) => {
    pen.fillStyle = style.getPropertyValue("--bad");
    for (let depth = 0; depth < blocks; depth++) {
      pen.globalAlpha = 0.03 + 0.97 * (value(column, depth) / highest) ** 2;
      pen.fillRect(...corner(column, depth), width - 1, height);
    }
    pen.globalAlpha = 1;
    pen.fillStyle = style.color;
    pen.save();
    pen.translate(left + (column + 0.5) * width, floor + 4);
    pen.rotate(-Math.PI / 2);
    pen.fillText(word(column), 0, 0, labels - 6);
    pen.restore();
  });
  pen.fillText(`block ${blocks - 1}`, left - 5, 9);
  pen.fillText("block 0", left - 5, floor - 5);
  const [x, y] = corner(Math.floor(row.culprit.token / step), row.culprit.block);
  pen.strokeStyle = style.color;
  pen.lineWidth = 2;
  pen.strokeRect(x - 1, y - 1, width + 1, height + 2);

  canvas.onmousemove = (event) => {
    const column = Math.floor((event.offsetX - left) / width), depth = Math.floor((floor - event.offsetY) / height);
    const inside = column >= 0 && column < starts.length && depth >= 0 && depth < blocks;
    canvas.title = inside ? `${word(column)}, block ${depth}: ${value(column, depth).toFixed(2)}` : "";
  };
  return element("div", "map", canvas);
}

function folded(title, content, open) {
  const details = element("details", "", element("summary", "", title));
  const fill = () => details.children.length === 1 && details.append(content());
  details.ontoggle = fill;
  if (open) {
    details.open = true;
    fill();
  }
  return details;
}

function article(index, number, row, open) {
  const marks = index.marks[number], score = index.scores[number], flagged = marks & FLAGGED;
  const tags = [
    row.id ? `id ${row.id}` : `row ${number + 1}`,
    index.groupNames[index.groups[number]],
    flagged && "flagged",
    marks & UNFAMILIAR && "unfamiliar",
    row.label !== null && (row.label ? "labelled hallucinated" : "labelled clean"),
    marks & REPAIRED && `repaired; scored ${row.before[1].toFixed(2)} before`,
    row.repair?.action === "kept" && `kept, after ${row.repair.candidates} candidates`,
  ];
  const body = element("div", "", ...tags.filter(Boolean).map((tag) => element("span", "tag", tag)));
  if (row.question) body.append(element("p", "question", row.question));
  if (marks & REPAIRED) body.append(element("p", "before", row.before[0]));
  if (row.answer) body.append(highlighted(row, flagged));
  if (score < 0) body.append(element("p", "warning", `Not scored. ${row.why ?? ""}`));
  if (row.context) body.append(folded("Context", () => element("p", "context", row.context)));
  if (row.grid) {
    const title = `Token × block map; the culprit is “${row.culprit.text}” at block ${row.culprit.block}`;
    body.append(folded(title, () => heatMap(row), open));
  }
  const shownScore = element("div", "score", score < 0 ? "–" : score.toFixed(2));
  return element("article", flagged ? "flagged" : "", shownScore, body);
}

async function main() {
  const index = await unpack(byId("index"));
  const { scores, marks, labels, groups, groupNames, blockRows } = index;
  const order = Array.from(scores.keys()).sort((a, b) => scores[b] - scores[a] || a - b);
  const filters = {
    "All answers": () => true,
    "Flagged": (at) => marks[at] & FLAGGED,
    "Not flagged": (at) => scores[at] >= 0 && !(marks[at] & FLAGGED),
    "Repaired": (at) => marks[at] & REPAIRED,
    "Unfamiliar": (at) => marks[at] & UNFAMILIAR,
    "False alarms": (at) => labels[at] === 0 && marks[at] & FLAGGED,
    "Missed": (at) => labels[at] === 1 && scores[at] >= 0 && !(marks[at] & FLAGGED),
    "Not scored": (at) => scores[at] < 0,
  };
  for (const [name, passes] of Object.entries(filters)) {
    if (order.some(passes)) byId("show").add(new Option(name));
  }
  byId("group").add(new Option("All groups", -1));
  groupNames.slice(0, 1000).forEach((name, at) => byId("group").add(new Option(name ?? "(none)", at)));
  byId("group").hidden = groupNames.length < 2;

  // Opening blocks takes time, so work for a filter that has since changed is dropped.
  let matching = [], turn = 0;

  async function showMore(own = turn) {
    const list = byId("answers"), first = list.children.length, next = matching.slice(first, first + PAGE_ROWS);
    const blocks = await Promise.all(next.map((at) => block(Math.floor(at / blockRows))));
    if (own !== turn || first !== list.children.length) return;
    list.append(...next.map((at, place) => article(index, at, blocks[place][at % blockRows], first + place === 0)));
    byId("more").hidden = list.children.length === matching.length;
    list.ariaBusy = "false";
  }

  async function filter() {
    const own = ++turn, group = Number(byId("group").value), wanted = byId("search").value.toLowerCase();
    byId("answers").ariaBusy = "true";
    let kept = order.filter((at) => filters[byId("show").value](at) && (group < 0 || groups[at] === group));
    if (wanted) {
      byId("found").value = "Searching…";
      const holds = [];
      for (let number = 0; number < packedBlocks.length && own === turn; number++) {
        for (const row of await block(number)) {
          const texts = [row.id, row.question, row.context, row.answer, row.before?.[0]];
          holds.push(texts.some((text) => text?.toLowerCase().includes(wanted)));
        }
      }
      kept = kept.filter((at) => holds[at]);
    }
    if (own !== turn) return;
    matching = kept;
    byId("found").value = `${kept.length.toLocaleString("en")} of ${order.length.toLocaleString("en")}`;
    byId("answers").replaceChildren();
    await showMore(own);
  }

  byId("filters").oninput = filter;
  byId("more").onclick = () => showMore();
  await filter();
}

main();
