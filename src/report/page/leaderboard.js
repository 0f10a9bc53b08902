const PAGE_LENGTH = 20;

const stateField = {
  name: "state",
  of: (entry) => entry.state,
  classOf: (entry) => (entry.state.includes("failed") ? "failed" : ""),
};

const memberFields = () => [
  { name: study.noun, of: (member) => member.id },
  stateField,
  { name: study.scoreAxis, of: (member) => member.step },
  { name: "time", of: (member) => member.seconds, write: (member) => duration(member.seconds) },
];

const groupFields = () => [
  {
    name: "count",
    of: (group) => group.counted,
    write: (group) => group.count,
    classOf: (group) => (group.counted < group.ids.length ? "failed" : ""),
  },
  stateField,
  { name: study.scoreAxis, of: (group) => group.step, write: (group) => group.steps },
];

// A field is a column of the table. Those that no entry has are left out.
function leaderboardFields() {
  const fields = [
    { name: "rank", of: (entry) => entry.rank },
    ...(isGrouped ? groupFields() : memberFields()),
    ...columns.map((column, i) => ({
      ...column,
      of: (entry) => entry.values[i],
      write: (entry) => shownValue(entry, i),
      classOf: () => (i === 0 && study.isScored ? "score" : ""),
    })),
  ];
  if (isGrouped) {
    fields.push({ name: `${study.noun}s`, of: (group) => group.ids[0], write: (group) => group.list });
  } else if (!columns.some((column) => column.isSetting)) {
    fields.push({ name: "what", of: (member) => member.label || null });
  }
  return fields
    .filter((field) => entries.some((entry) => field.of(entry) !== null))
    .map((field) => ({
      write: (entry) => written(field.of(entry)),
      classOf: () => "",
      alignment: entries.some((entry) => isNumber(asNumber(field.of(entry)))) ? "number" : "",
      ...field,
    }));
}

// In either direction, numbers come before text such as NaN, and what is missing comes last.
function sortedBy(field, sign) {
  const kind = (value) => (value === null ? 2 : isNumber(asNumber(value)) ? 0 : 1);
  return [...view.shown].sort((first, second) => {
    const [a, b] = [field.of(first), field.of(second)];
    return kind(a) - kind(b) || sign * compareValues(a, b);
  });
}

function matching(query) {
  const words = query.toLowerCase().split(/\s+/);
  return entries.filter((entry) => {
    const text = `${nameOf(entry)} ${entry.state} ${settingsOf(entry)} ${entry.label}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

function leaderboardCell(entry, field) {
  const [value, text] = [field.of(entry), field.write(entry)];
  const className = `${field.alignment} ${field.classOf(entry)}`;
  const title = entry.isGroup && !field.isSetting ? text : value ?? "";
  const [mean, spread] = entry.isGroup && !field.isSetting ? text.split(/(?= \u00b1)/) : [text];
  return element("td", { className, title }, mean, spread ? element("span", { className: "spread" }, spread) : "");
}

function leaderboardRow(entry, fields) {
  const cells = fields.map((field) => leaderboardCell(entry, field));
  if (leaders.includes(entry)) cells[0].prepend(swatch(leaderColour(entry)));
  const row = element("tr", { onclick: () => change("selected", entry) }, ...cells);
  row.setAttribute("aria-selected", entry === view.selected);
  return row;
}

function addLeaderboard() {
  const fields = leaderboardFields();
  let [key, sign, page, rows] = [fields[0], 1, 0, entries];
  const body = element("tbody", {});
  const count = element("span", {});
  const [previous, next] = [["Previous", -1], ["Next", 1]].map(([label, stride]) =>
    element("button", { onclick: () => turnTo(page + stride) }, label));
  const headings = fields.map((field) => {
    const onclick = () => {
      [key, sign] = [field, key === field ? -sign : 1];
      sort();
    };
    const className = `${field.alignment} ${field.isSetting ? "setting" : ""}`;
    return element("th", { className, title: field.name }, element("button", { onclick }, field.name));
  });

  function turnTo(wanted) {
    page = wanted;
    const [first, end] = [page * PAGE_LENGTH, Math.min((page + 1) * PAGE_LENGTH, rows.length)];
    body.replaceChildren(...rows.slice(first, end).map((entry) => leaderboardRow(entry, fields)));
    count.textContent = rows.length ? `${first + 1}\u2013${end} of ${rows.length}` : "No match";
    previous.disabled = page === 0;
    next.disabled = end === rows.length;
  }

  function sort() {
    rows = sortedBy(key, sign);
    const order = sign > 0 ? "ascending" : "descending";
    headings.forEach((heading, i) => heading.setAttribute("aria-sort", fields[i] === key ? order : "none"));
    turnTo(0);
  }

  let typing;
  const filter = element("input", { type: "search", placeholder: "Filter by a setting or state" });
  filter.setAttribute("aria-label", filter.placeholder);
  filter.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => change("shown", matching(filter.value)), 150);
  };
  listeners.shown.push(sort);
  listeners.selected.push(() => {
    const place = rows.indexOf(view.selected);
    turnTo(place < 0 ? page : Math.floor(place / PAGE_LENGTH));
  });
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  section("leaderboard", "Leaderboard",
    element("div", { className: "controls" }, filter, count, previous, next),
    element("div", { className: "scroll" }, table));
  sort();
}
