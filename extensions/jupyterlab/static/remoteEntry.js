// What JupyterLab expects of a prebuilt extension, written out so that installing needs no build:
// it passes its own packages to init(), and then asks get() for the plugin.
(() => {
  const source = new URL("plugin.js", document.currentScript.src).href;
  let packages;

  async function shared(name) {
    const versions = Object.values(packages[name]);
    const make = await (versions.find((each) => each.loaded) ?? versions[0]).get();
    return make();
  }

  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB["notebook-slurm"] = {
    init(scope) {
      packages = scope;
    },
    async get() {
      const plugin = await (await import(source)).makePlugin(shared);
      return () => ({ __esModule: true, default: plugin });
    },
  };
})();
