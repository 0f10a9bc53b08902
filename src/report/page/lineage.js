// Under PBT: a row for each member, and a line for each copy, from the donor's row to the taker's.

const copies = study.lineage
  .map(([taker, step, donor, donorStep, values]) => ({ taker, step, donor, donorStep, values }))
  .filter((copy) => memberById.has(copy.taker))
  .sort((a, b) => a.step - b.step);

// The copies that this member's weights came through, earliest first.
function ancestryOf(member) {
  const [ancestry, unused] = [[], new Set([...copies].reverse())];
  for (let [id, before] = [member.id, Infinity]; ;) {
    const copy = [...unused].find(({ taker, step }) => taker === id && step < before);
    if (!copy) return ancestry.reverse();
    ancestry.push(copy);
    unused.delete(copy);
    [id, before] = [copy.donor, copy.donorStep];
  }
}

function lineagePlot() {
  const ids = members.map((member) => member.id);
  const rows = categoryAxis(ids);
  const downwards = {
    at: (id) => 1 - rows.at(id),
    ticks: (count) => rows.ticks(count).map(([place, label]) => [1 - place, label]),
    spacing: 16,
  };
  const drawn = copies.filter((copy) => memberById.has(copy.donor));
  const [first, last] = extent(copies.flatMap((copy) => [copy.step, copy.donorStep]));
  const steps = [...new Set(copies.map((copy) => copy.step))];
  const period = steps.length > 1 ? extent(steps.slice(1).map((step, i) => step - steps[i]))[0] : 1;
  const [start, end] = [Math.max(first - period, 0), last + period];
  // A copy takes no time; the slant shows its direction.
  const slant = period / 2;
  const traceCopy = (pen, copy, x, y) =>
    segment(pen, x(copy.donorStep), y(copy.donor), x(copy.step + slant), y(copy.taker));
  return {
    title: `Who copied whom, with the best ${study.noun} at the top`,
    xName: study.stepNoun,
    height: Math.min(60 + 20 * ids.length, 520),
    axes: () => [numberAxis([start, end], { isWhole: true }), downwards],
    draw(pen, x, y) {
      pen.globalAlpha = Math.min(0.8, Math.max(0.06, 6 / Math.sqrt(drawn.length)));
      pen.fillStyle = colour("crowd");
      for (const copy of drawn) {
        stroke(pen, "crowd", 1, () => traceCopy(pen, copy, x, y));
        dot(pen, x(copy.step + slant), y(copy.taker), 2.5);
        pen.fill();
      }
    },
    highlight(pen, x, y) {
      const ancestry = ancestryOf(view.selected).filter((copy) => memberById.has(copy.donor));
      pen.lineJoin = "round";
      stroke(pen, leaderColour(view.selected), 3, () => {
        pen.moveTo(x(start), y(ancestry.length ? ancestry[0].donor : view.selected.id));
        for (const copy of ancestry) {
          pen.lineTo(x(copy.donorStep), y(copy.donor));
          pen.lineTo(x(copy.step + slant), y(copy.taker));
        }
        pen.lineTo(x(end), y(view.selected.id));
      });
    },
    spots(x, y, visit) {
      for (const copy of drawn) {
        const left = x(copy.step + slant);
        visit(left, left, y(copy.taker), memberById.get(copy.taker), () =>
          `copied ${copy.donor} after ${study.stepNoun} ${copy.step}\n${copy.values}`);
      }
    },
  };
}

function addLineage() {
  if (!copies.length) return;
  const [heading, list] = [element("p", {}), element("ol", {})];

  function describe() {
    const ancestry = ancestryOf(view.selected);
    heading.textContent = `The weights of ${nameOf(view.selected)} ${ancestry.length ? "came this way:" : "are its own."}`;
    list.replaceChildren(...ancestry.map((copy) => element("li", {},
      `After ${study.stepNoun} ${copy.step}, ${study.noun} ${copy.taker} copied ${copy.donor} and went on with ${copy.values}`)));
  }

  listeners.selected.push(describe);
  section("lineage", "Lineage", chart(lineagePlot()), heading, list);
  describe();
}
