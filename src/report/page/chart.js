// A chart has two canvases, so that choosing an entry redraws only that entry.
//
// `plot` has: title; xName; height; axes(isLog), which gives [x, y]; draw(pen, x, y) for all that are
// shown; highlight(pen, x, y) for the selected; and spots(x, y, visit), which calls
// visit(left, right, top, member, describe) for all that can be pointed at. Their x and y give pixels.
// If it has isLog, the reader can change that.

const MARGIN = { top: 8, right: 10, bottom: 38 };
const REACH = 14;

function preparedPen(canvas) {
  const ratio = devicePixelRatio;
  canvas.width = canvas.clientWidth * ratio;
  canvas.height = canvas.clientHeight * ratio;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  return pen;
}

function fitted(pen, label, width) {
  const letters = [...label];
  let length = Math.min(letters.length, 60);
  const cut = () => letters.slice(0, length).join("") + (length < letters.length ? "\u2026" : "");
  while (length > 1 && pen.measureText(cut()).width > width) length--;
  return cut();
}

function stroke(pen, colourName, width, trace) {
  pen.strokeStyle = colour(colourName);
  pen.lineWidth = width;
  pen.beginPath();
  trace();
  pen.stroke();
}

function segment(pen, x0, y0, x1, y1) {
  pen.moveTo(x0, y0);
  pen.lineTo(x1, y1);
}

function dot(pen, left, top, radius) {
  pen.beginPath();
  pen.arc(left, top, radius, 0, 2 * Math.PI);
}

// Gives the functions from values to pixels.
function drawAxes(pen, { clientWidth, clientHeight }, [xAxis, yAxis], xName) {
  const bottom = clientHeight - MARGIN.bottom;
  const yTicks = yAxis.ticks(Math.max(2, Math.floor(bottom / (yAxis.spacing || 36))));
  const widest = extent(yTicks.map(([, label]) => pen.measureText(label).width))[1];
  const left = Math.min(Math.max(widest, 28), 180) + 10;
  const width = clientWidth - left - MARGIN.right;
  const xPixel = (place) => left + place * width;
  const yPixel = (place) => bottom - place * (bottom - MARGIN.top);
  const xTicks = xAxis.ticks(Math.max(2, Math.floor(width / 56)));
  stroke(pen, "rule", 1, () => {
    for (const [place] of yAxis.rules || yTicks) segment(pen, left, yPixel(place), left + width, yPixel(place));
    for (const [place] of xTicks) segment(pen, xPixel(place), MARGIN.top, xPixel(place), bottom);
  });
  Object.assign(pen, { fillStyle: colour("faint"), textAlign: "right", textBaseline: "middle" });
  for (const [place, label] of yTicks) pen.fillText(fitted(pen, label, left - 8), left - 6, yPixel(place));
  pen.textAlign = "center";
  for (const [place, label] of xTicks) {
    pen.fillText(fitted(pen, label, width / xTicks.length - 4), xPixel(place), bottom + 11);
  }
  pen.fillText(fitted(pen, xName, width), left + width / 2, bottom + 28);
  return [(value) => xPixel(xAxis.at(value)), (value) => yPixel(yAxis.at(value))];
}

function nearestSpot(plot, scales, { offsetX, offsetY }) {
  let nearest = { distance: REACH };
  plot.spots(...scales, (left, right, top, member, describe) => {
    const distance = Math.hypot(Math.max(left - offsetX, offsetX - right, 0), top - offsetY);
    if (distance < nearest.distance) nearest = { distance, member, text: describe() };
  });
  return nearest;
}

function chart(plot) {
  const [base, overlay] = [element("canvas", {}), element("canvas", {})];
  const area = element("div", { className: "plot" }, base, overlay);
  area.style.height = `${plot.height || 250}px`;
  area.setAttribute("role", "img");
  area.setAttribute("aria-label", `${plot.title} by ${plot.xName}`);
  const logBox = element("input", { type: "checkbox", checked: plot.isLog, onchange: redraw });
  const note = element("span", {});
  const caption = element("figcaption", {}, element("b", {}, plot.title), note);
  if (plot.isLog !== undefined) caption.append(element("label", {}, logBox, " log"));
  let scales = null;

  function highlight() {
    if (scales && view.selected) plot.highlight(preparedPen(overlay), ...scales);
  }

  function redraw() {
    if (!area.clientWidth) return;
    const [pen, axes] = [preparedPen(base), plot.axes(logBox.checked)];
    note.textContent = axes[1].isCut ? "outliers at the edge" : "";
    scales = drawAxes(pen, area, axes, plot.xName);
    plot.draw(pen, ...scales);
    highlight();
  }

  overlay.onmousemove = (event) => {
    const { member, text } = scales ? nearestSpot(plot, scales, event) : {};
    overlay.style.cursor = member ? "pointer" : "";
    showTip(event, member && `${nameOf(member)}\n${text}`);
  };
  overlay.onmouseleave = (event) => showTip(event, "");
  overlay.onclick = (event) => {
    const { member } = nearestSpot(plot, scales, event);
    if (member && entryOf(member)) change("selected", entryOf(member));
  };
  listeners.shown.push(redraw);
  listeners.selected.push(highlight);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  new ResizeObserver(redraw).observe(area);
  return element("figure", {}, caption, area);
}

// `makers` give plots. Many charts wait to be asked for.
function chartGrid(makers) {
  const AT_ONCE = 12;
  const grid = element("div", { className: makers.length < 3 ? "charts few" : "charts" });
  const more = element("button", { onclick: addSome });
  const controls = element("div", { className: "controls" }, more);

  function addSome() {
    grid.append(...makers.splice(0, AT_ONCE).map((make) => chart(make())));
    more.textContent = `${makers.length} more`;
    if (!makers.length) controls.remove();
  }

  const whole = element("div", {}, grid, controls);
  addSome();
  return whole;
}
