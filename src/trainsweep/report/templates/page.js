const table = document.getElementById("cases");
const rows = [...table.tBodies[0].rows];
const headers = [...table.tHead.rows[0].cells];
const filter = document.getElementById("filter");
// Remarks quote other cases' settings, so a filter on them would find the wrong rows.
const textOf = (cell) => cell.firstChild?.textContent ?? "";
// A phone's keyboard curls the quotes that are typed.
const plain = (text) => text.toLowerCase().replace(/[“”„«»]/g, '"').replace(/[‘’]/g, "'");
const facts = new Map(
  rows.map((row) => {
    const fields = new Map(Object.entries(JSON.parse(row.dataset.fields)));
    const shown = [...row.querySelectorAll("td.text")].map(textOf);
    if (fields.get("baseline")?.includes("on")) shown.push("baseline");
    if (fields.has("tuned")) shown.push(fields.get("tuned").includes("on") ? "tuned" : "as written");
    if (fields.get("amp")?.includes("fp32")) shown.push("fp32");
    const text = [...shown, ...fields.get("status"), ...fields.get("machine")].join(" ");
    return [row, { fields, text: plain(text) }];
  }),
);
const keys = [...new Set([...facts.values()].flatMap(({ fields }) => [...fields.keys()]))];

// A word matches where one starts, and a number must be whole: 16 is neither bf16 nor 160.
function wordTest(word) {
  const escaped = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const pattern = new RegExp(`(^|[^a-z0-9])${escaped}${/\d$/.test(word) ? "(?!\\.?\\d)" : ""}`);
  return ({ text }) => pattern.test(text);
}

const limits = ["input", "host", "device", "compute"];
const values = (key) => [...facts.values()].flatMap(({ fields }) => fields.get(key) ?? []);
const isNumber = (text) => /^\d+(\.\d+)?$/.test(text ?? "");

// The start or the end of a name will do: batch for batch_size, width for args.width.
function keysFor(name) {
  return keys.includes(name) ? [name] : keys.filter((key) => key.startsWith(`${name}_`) || key.endsWith(`_${name}`) || key.endsWith(`.${name}`));
}

// The one setting with numbers that a word beside a number means: workers, worker or batch.
function countedKey(word) {
  const found = [...keysFor(word), ...keysFor(`${word}s`)];
  return found.find((key) => values(key).some(isNumber));
}

// Turns "4 workers", "batch 64" and "device" into the conditions that they mean.
function conditions(words) {
  const terms = [];
  for (let n = 0; n < words.length; n++) {
    const pair = words.slice(n, n + 2);
    const [number, word] = isNumber(pair[0]) ? pair : pair.toReversed();
    const key = pair.length === 2 && isNumber(number) && countedKey(word);
    if (key) n++;
    terms.push(key ? `${key}=${number}` : limits.includes(pair[0]) && keys.includes("limit") ? `limit=${pair[0]}` : pair[0]);
  }
  return terms;
}

// Returns null for a term that names no setting, and that no case has.
function termTest(term) {
  const [, name, value] = term.match(/^([^=]+)=(.*)$/) ?? [];
  const named = name ? keysFor(name) : [];
  if (!named.length) return [term, term.replaceAll("-", "_")].map(wordTest).find((test) => [...facts.values()].some(test)) ?? null;
  const spellings = [value, value.replaceAll("-", "_")];
  // A workload may be named without its file.
  const equal = (own) => !value || [own, own.split(":").at(-1)].some((text) => spellings.includes(plain(text))) || (own !== "" && Number(own) === Number(value));
  return ({ fields }) => named.some((key) => fields.get(key)?.some(equal));
}

function applyFilter() {
  // Commas and brackets part terms too, so that a case's id can be pasted.
  const typed = plain(filter.value).replace(/\s+=\s*/g, "=").replace(/\bbatch size\b/g, "batch_size");
  const words = (typed.match(/(?:"[^"]*"|[^\s,[\]])+/g) ?? []).map((word) => word.replaceAll('"', ""));
  const terms = conditions(words);
  const tests = terms.map(termTest);
  for (const row of rows) row.hidden = !tests.every((test) => test?.(facts.get(row)));
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${rows.length} cases`;
  const read = terms.join(" ");
  document.getElementById("reading").textContent = read === words.join(" ") ? "" : `Read as: ${read}`;
  const unknown = terms.filter((_, n) => !tests[n]);
  const unmet = terms.filter((_, n) => tests[n] && ![...facts.values()].some(tests[n]));
  document.getElementById("problem").textContent = unknown.length
    ? `Not understood: ${unknown.join(", ")}. No case has that. Write a word, or KEY=VALUE with one of these keys: ${[...keys].sort().join(", ")}.`
    : unmet.map(choices).join(" ") || (shown ? "" : "No case matches all of these terms.");
}

function choices(term) {
  const own = [...new Set(keysFor(term.split("=")[0]).flatMap(values))];
  return `No case has ${term}. Its values here: ${own.sort(new Intl.Collator("en", { numeric: true }).compare).join(", ")}.`;
}

function sortBy(header) {
  const isText = header.classList.contains("text");
  const ascending = header.ariaSort ? header.ariaSort === "descending" : isText;
  const sign = ascending ? 1 : -1;
  for (const other of headers) other.removeAttribute("aria-sort");
  header.ariaSort = ascending ? "ascending" : "descending";
  const collator = new Intl.Collator("en", { numeric: true });
  rows.sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
    if (isText) return sign * collator.compare(textOf(a), textOf(b));
    const [x, y] = [a.dataset.value, b.dataset.value];
    // A missing reading comes last in either direction.
    return x === undefined || y === undefined ? (x === undefined) - (y === undefined) : sign * (x - y);
  });
  for (const row of rows) table.tBodies[0].append(row);
}

filter.addEventListener("input", applyFilter);
// After Back, a browser may put the text back without an input event.
for (const event of ["pageshow", "popstate"]) addEventListener(event, () => setTimeout(applyFilter));
for (const header of headers) header.addEventListener("click", () => sortBy(header));
applyFilter();

// A phone shows a table's key columns, and the others on request.
for (const box of [...document.querySelectorAll("table")].map((each) => each.parentElement)) {
  const hint = Object.assign(document.createElement("p"), { className: "sideways remarks", textContent: "Scroll sideways for more columns →" });
  const update = () => (hint.hidden = box.scrollWidth <= box.clientWidth + 1);
  if (box.querySelector(".minor")) {
    const button = Object.assign(document.createElement("button"), { className: "more", textContent: "Show all columns" });
    button.addEventListener("click", () => {
      button.textContent = box.classList.toggle("whole") ? "Show fewer columns" : "Show all columns";
      update();
    });
    box.before(button);
  }
  box.before(hint);
  addEventListener("resize", update);
  update();
}

// The link holds the picture itself, so that it works when the page is sent alone.
for (const figure of document.querySelectorAll("figure")) {
  const link = { href: figure.querySelector("img").src, download: `${figure.id}.svg`, textContent: "Save" };
  figure.querySelector("figcaption").append(" ", Object.assign(document.createElement("a"), link));
}
