// Keeps the prepared views through Back and reload, on which MLflow forgets all of a view but its filter.
function keepViews({ sweep, experiment, views }) {
  const first = JSON.stringify(Object.values(views)[0]);
  if (localStorage.bisweep !== sweep + first) { // only once, so that the user's changes stay
    localStorage.bisweep = sweep + first;
    localStorage[`MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`] = first;
    localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
    localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
    localStorage["runs_page.page_size_v0"] = "500";
  }
  // MLflow opens a saved view only from an address that has no filter.
  const query = (address) => new URLSearchParams(address.split("?")[1]);
  const viewOf = (address) => views[query(address).get("viewStateShareKey")];
  const asked = query(location.hash);
  if (viewOf(location.hash)?.searchFilter === asked.get("searchFilter")) {
    const kept = [...asked].filter(([name]) => ["viewStateShareKey", "compareRunsMode"].includes(name));
    history.replaceState(history.state, "", `${location.hash.split("?")[0]}?${new URLSearchParams(kept)}`);
  }
  addEventListener("hashchange", ({ oldURL, newURL }) => {
    if (viewOf(oldURL) !== viewOf(newURL)) location.reload();
  });
}
