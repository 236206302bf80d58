// Ties the sidebar into JupyterLab: its tab, command and launcher card, the server, and the open notebook.
import { Sidebar } from "./sidebar.js";

const OPEN = "notebook-slurm:open";
const ICON = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="20">
  <path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="M3 3h18v5H3zm2 1.5v2h2v-2zM3 9.5h18v5H3zM5 11v2h2v-2zM3 16h11v5H3zm2 1.5v2h2v-2zM16 15.5l6 3-6 3z"/>
</svg>`;

function asker(ServerConnection, settings) {
  return async (path, query = {}, method = "GET") => {
    // Watching must not keep an idle server from being culled.
    const search = new URLSearchParams(method === "GET" ? { ...query, no_track_activity: 1 } : query);
    const response = await ServerConnection.makeRequest(`${settings.baseUrl}nbslurm/${path}?${search}`, { method }, settings);
    const body = await response.json().catch(() => ({}));
    if (!response.ok) {
      throw new Error(body.message || `The server answers ${response.status}. Is it running, with notebook_slurm.ui.server enabled?`);
    }
    return body;
  };
}

function attacher(app, notebooks) {
  return (line) => {
    const panel = notebooks?.currentWidget;
    if (!panel) {
      throw new Error(`Open a notebook first. The line is: ${line}`);
    }
    const cells = panel.model.sharedModel;
    const above = cells.cells.slice(0, panel.content.activeCellIndex + 1);
    const isLoaded = above.some((cell) => /^%(re)?load_ext notebook_slurm/m.test(cell.getSource()));
    cells.insertCell(above.length, { cell_type: "code", source: isLoaded ? line : `%load_ext notebook_slurm\n${line}` });
    panel.content.activeCellIndex = above.length;
    app.shell.activateById(panel.id);
  };
}

export async function makePlugin(shared) {
  const names = ["@lumino/widgets", "@jupyterlab/services", "@jupyterlab/ui-components", "@jupyterlab/launcher", "@jupyterlab/notebook", "@jupyterlab/apputils", "@jupyterlab/application"];
  const lab = Object.assign({}, ...(await Promise.all(names.map((name) => shared(name).catch(() => ({}))))));
  const icon = new lab.LabIcon({ name: "notebook-slurm:runs", svgstr: ICON });

  function activate(app, notebooks, palette, restorer, launcher) {
    const widget = new lab.Widget();
    const sidebar = new Sidebar(widget.node, asker(lab.ServerConnection, app.serviceManager.serverSettings), attacher(app, notebooks));
    widget.id = "nbslurm-sidebar";
    Object.assign(widget.title, { icon, caption: "Slurm runs" });
    widget.onAfterShow = () => sidebar.start();
    widget.onAfterHide = () => sidebar.stop();
    app.shell.add(widget, "left", { rank: 250 });
    restorer?.add(widget, widget.id);
    app.commands.addCommand(OPEN, {
      label: "Slurm runs",
      caption: "List and control your Slurm runs",
      icon: (args) => (args.isPalette ? undefined : icon),
      execute: () => app.shell.activateById(widget.id),
    });
    palette?.addItem({ command: OPEN, category: "Slurm", args: { isPalette: true } });
    launcher?.add({ command: OPEN, category: "Other", rank: 5 });
  }

  const optional = [lab.INotebookTracker, lab.ICommandPalette, lab.ILayoutRestorer, lab.ILauncher].filter(Boolean);
  return { id: "notebook-slurm:sidebar", description: "Lists and controls Slurm runs.", autoStart: true, optional, activate };
}
