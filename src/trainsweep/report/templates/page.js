const table = document.getElementById("cases");
const rows = [...table.tBodies[0].rows];
const headers = [...table.tHead.rows[0].cells];
const filter = document.getElementById("filter");
// Remarks quote other cases' settings, so a filter on them would find the wrong rows.
const textOf = (cell) => cell.firstChild?.textContent ?? "";
const texts = new Map(rows.map((row) => [row, [...row.cells].map(textOf).join(" ").toLowerCase()]));

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/);
  for (const row of rows) row.hidden = !words.every((word) => texts.get(row).includes(word));
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${rows.length} cases`;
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
for (const header of headers) header.addEventListener("click", () => sortBy(header));
applyFilter();
