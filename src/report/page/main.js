function boardSwitch() {
  const choices = [[study.ofGroups, "Groups"], [study.ofMembers, `Each ${study.noun}`]];
  return element("div", { className: "switch" }, ...choices.map(([board, label]) => {
    const button = element("button", { onclick: () => show(board) }, label);
    button.setAttribute("aria-pressed", board.entries === entries);
    return button;
  }));
}

function addHeading({ heading, total }) {
  document.title = `${study.title} \u2013 covey`;
  const part = entries.length < total ? ` This page has the first ${entries.length}.` : "";
  const notes = isGrouped || !study.ofGroups ? study.notes.split("\n").filter(Boolean) : [];
  document.querySelector("main").append(
    element("header", {}, element("h1", {}, study.title), study.ofGroups ? boardSwitch() : ""),
    element("p", {}, `${heading}.${part}`),
    ...notes.map((note) => element("p", {}, note)));
}

// The results of covey.map come without logs.
function logOf({ log }) {
  if (log === undefined) return "";
  return log ? element("pre", {}, log) : element("p", {}, "It wrote nothing.");
}

function addFailures() {
  if (!study.failures.length) return;
  const parts = study.failures.map((failure, i) => element("details", { open: i < 3 },
    element("summary", {}, `${nameOf(failure)} (${failure.label}): `, element("span", {}, failure.message)),
    logOf(failure)));
  const rest = study.failed - study.failures.length;
  if (rest) parts.push(element("p", {}, `${rest} more failed; covey logs has their output.`));
  section("failures", "Failures", ...parts);
}

function show(board) {
  chooseBoard(board);
  document.querySelector("main").replaceChildren();
  addHeading(board);
  if (entries.length) addLeaderboard();
  addCurves();
  addSettings();
  addLineage();
  addTimeline();
  addFailures();
}

show(study.ofGroups || study.ofMembers);
