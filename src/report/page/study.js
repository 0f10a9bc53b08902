// The data that page.c wrote, and what the reader has chosen of it.
const study = JSON.parse(document.getElementById("study").textContent);
const members = study.ofMembers.entries;
const memberById = new Map(members.map((member) => [member.id, member]));

for (const member of members) Object.assign(member, { columns: study.ofMembers.columns, members: [member] });
for (const group of study.ofGroups ? study.ofGroups.entries : []) {
  Object.assign(group, {
    isGroup: true,
    label: "",
    columns: study.ofGroups.columns,
    members: group.ids.map((id) => memberById.get(id)).filter(Boolean),
    values: group.cells.map((cell) => cell.value),
    curves: group.cells.map((cell) => cell.curve),
  });
  for (const member of group.members) member.group = group;
}

// The page ranks either the groups or the members. An entry is one of those.
let isGrouped, columns, entries, leaders, view, listeners;

function chooseBoard(board) {
  ({ columns, entries } = board);
  isGrouped = board === study.ofGroups;
  leaders = entries.slice(0, 5).filter((entry) => entry.rank);
  view = { shown: entries, selected: entries[0] };
  listeners = { shown: [], selected: [] };
}

const shownLeaders = () => leaders.filter((entry) => view.shown.includes(entry)).reverse();
const leaderColour = (entry) => (leaders.includes(entry) ? `top-${leaders.indexOf(entry)}` : "ink");
const entryOf = (member) => (isGrouped && !member.isGroup ? member.group : member);

function change(name, value) {
  view[name] = value;
  for (const listener of listeners[name]) listener();
}

const isNumber = (value) => typeof value === "number";

// Text such as "3e-4" sorts and plots as a number, but is shown as it was given. As in study.c,
// digits that begin with a zero are a name.
function asNumber(value) {
  const spellsNumber = typeof value === "string" && /^[-+]?(?!0\d)(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(value);
  return spellsNumber && Number.isFinite(Number(value)) ? Number(value) : value;
}

function written(value) {
  if (!isNumber(value)) return value === null ? "" : value;
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e15) return String(value);
  if (size >= 1e-4 && size < 1e6) return String(Number(value.toPrecision(5)));
  return Number(value.toPrecision(5)).toExponential();
}

function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 59.95) return `${Number(seconds.toFixed(seconds < 1 ? 3 : 1))}s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return hours ? `${hours}h${two(minutes)}m` : `${minutes}m${two(whole % 60)}s`;
}

function nameOf(entry) {
  if (!entry.isGroup) return `${study.noun} ${entry.id}`;
  return `${study.noun}${entry.ids.length === 1 ? "" : "s"} ${entry.list.replace(/(?<=.{40}),.*/, ",\u2026")}`;
}

function settingsOf(entry) {
  const pairs = entry.columns.flatMap(({ name, isSetting }, i) =>
    isSetting && entry.values[i] !== null ? [`${name}=${written(entry.values[i])}`] : []);
  return pairs.length ? pairs.join(" ") : entry.label;
}

// A group's metric comes with its spread.
const shownValue = (entry, column) => entry.cells?.[column].text ?? written(entry.values[column]);

// Numbers first, and "layer2" before "layer10".
const collator = new Intl.Collator("en", { numeric: true });
function compareValues(first, second) {
  const [a, b] = [asNumber(first), asNumber(second)];
  // Long integers may round to one number.
  if (isNumber(a) && isNumber(b)) return a - b || (Math.abs(a) < 1e15 ? 0 : collator.compare(first, second));
  return isNumber(b) - isNumber(a) || collator.compare(a, b);
}
