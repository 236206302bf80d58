// The list of runs. The server works out what a run looks like and escapes it; all else here is set as text.
const POLL_MS = 2000;
const SOON_MS = 300;
const CONFIRM_MS = 5000;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function setOptions(select, names) {
  if (JSON.stringify(names) !== JSON.stringify([...select.options].map((option) => option.value))) {
    const chosen = select.value;
    select.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
    select.value = names.includes(chosen) ? chosen : names[0];
  }
  return select;
}

// Only when it differs, so that a selection or a scroll position is not lost.
function setHtml(node, html) {
  if (node.shownHtml !== html) {
    node.innerHTML = node.shownHtml = html;
  }
}

class Detail {
  constructor(sidebar, run) {
    this.sidebar = sidebar;
    this.path = `runs/${encodeURIComponent(run.key)}`;
    this.drawn = "";
    this.buttons = new Map(sidebar.look.controls.map((control) => [control, this.button(control)]));
    this.signal = setOptions(element("select", { title: "Signal to send" }), sidebar.look.signals);
    this.metric = element("select", { title: "Metric to draw", hidden: true, onchange: () => sidebar.poll() });
    this.problem = element("div", { className: "nbslurm-error" });
    this.parts = { outcome: element("div"), chart: element("div"), usage: element("div") };
    this.parts.trace = element("div", { className: "nbslurm-scroll" });
    this.parts.log = element("div", { className: "nbslurm-log" });
    const attach = element("button", { title: `Insert into the open notebook: ${run.attach}` }, "Attach");
    attach.onclick = () => this.attempt(() => sidebar.attach(run.attach));
    const controls = [...this.buttons].flatMap(([{ action }, button]) => (action === "signal" ? [this.signal, button] : [button]));
    const { outcome, chart, usage, trace, log } = this.parts;
    const row = element("div", { className: "nbslurm-controls" }, ...controls, attach);
    this.node = element("div", { className: "nbslurm-card-body" }, row, this.problem, outcome, this.metric, chart, usage, trace, log);
  }

  button({ action, label }) {
    const button = element("button", { disabled: true }, label);
    const ask = (isAsking) => {
      button.classList.toggle("nbslurm-confirm", isAsking);
      button.textContent = isAsking ? "Really cancel?" : label;
    };
    button.onclick = (event) => {
      if (event.detail > 1) {
        return; // the second half of a double click is no answer
      }
      if (action === "cancel" && button.textContent === label) {
        ask(true);
        setTimeout(() => ask(false), CONFIRM_MS);
        return;
      }
      ask(false);
      button.disabled = true;
      this.attempt(() => this.sidebar.ask(`${this.path}/${action}`, { signal: this.signal.value }, "POST"));
    };
    return button;
  }

  async attempt(action) {
    this.problem.textContent = "";
    try {
      await action();
    } catch (error) {
      this.problem.textContent = error.message;
    }
    this.sidebar.poll();
  }

  // Returns whether a control is under way.
  async refresh() {
    const { controls, chart, ...texts } = await this.sidebar.ask(this.path, { chart: this.metric.value, drawn: this.drawn });
    for (const [{ action, tip }, button] of this.buttons) {
      const { refusal, busy, hidden } = controls[action];
      Object.assign(button, { hidden, disabled: Boolean(refusal) || busy, title: refusal ? `Not now: ${refusal}` : tip });
    }
    this.signal.disabled = Boolean(controls.signal.refusal);
    if (chart) {
      this.drawn = chart.drawn;
      setOptions(this.metric, chart.titles).hidden = chart.titles.length < 2;
      setHtml(this.parts.chart, chart.html);
    }
    Object.entries(texts).forEach(([name, html]) => setHtml(this.parts[name], html));
    return Object.values(controls).some((control) => control.busy);
  }
}

export class Sidebar {
  constructor(node, ask, attach) {
    Object.assign(this, { ask, attach, cards: new Map(), open: null, isShown: false });
    this.words = element("input", { type: "search", placeholder: "Filter", className: "nbslurm-wide", oninput: () => this.poll() });
    this.kind = element("select", { title: "Which runs to list", onchange: () => this.poll() });
    this.problem = element("div", { className: "nbslurm-error" });
    this.list = element("div");
    this.remark = element("div", { className: "nbslurm-quiet" });
    this.node = node;
    node.classList.add("nbslurm");
    const filters = element("div", { className: "nbslurm-controls" }, this.words, this.kind);
    node.append(element("h2", {}, "Slurm runs"), filters, this.problem, this.list, this.remark);
    document.addEventListener("visibilitychange", () => this.poll());
  }

  start() {
    this.isShown = true;
    this.poll();
  }

  stop() {
    this.isShown = false;
  }

  // One request at a time, and none while nobody can see the answer.
  async poll() {
    clearTimeout(this.timer);
    this.isOverdue = this.isPolling;
    if (this.isPolling || !this.isShown || document.hidden) {
      return;
    }
    this.isPolling = true;
    let isBusy = false;
    try {
      isBusy = await this.refresh();
      this.problem.textContent = "";
    } catch (error) {
      this.problem.textContent = error.message;
    }
    this.isPolling = false;
    this.timer = setTimeout(() => this.poll(), this.isOverdue ? 0 : isBusy ? SOON_MS : POLL_MS);
  }

  async refresh() {
    if (!this.look) {
      this.look = await this.ask("look");
      this.node.append(element("style", {}, this.look.style));
      setOptions(this.kind, this.look.kinds);
    }
    const { runs, remark } = await this.ask("runs", { filter: this.words.value, kind: this.kind.value });
    this.cards = new Map(runs.map((run) => [run.key, this.cards.get(run.key) ?? this.card(run)]));
    runs.forEach((run) => setHtml(this.cards.get(run.key).firstChild, run.html));
    const cards = [...this.cards.values()];
    if (cards.length !== this.list.children.length || cards.some((card, place) => card !== this.list.children[place])) {
      this.list.replaceChildren(...cards);
    }
    this.remark.textContent = remark;
    return this.open?.node.isConnected && this.open.refresh();
  }

  card(run) {
    const head = element("div", { className: "nbslurm-card-head", tabIndex: 0 });
    const card = element("div", { className: "nbslurm-card" }, head);
    head.onkeydown = (event) => event.key === "Enter" && head.click();
    head.onclick = () => {
      const wasOpen = this.open?.node.parentNode === card;
      this.open?.node.remove();
      this.open = wasOpen ? null : new Detail(this, run);
      card.append(this.open?.node ?? "");
      this.poll();
    };
    return card;
  }
}
