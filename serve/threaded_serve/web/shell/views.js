// Shows the view that the address names.

export function startViews() {
  const views = [...document.querySelectorAll("[data-view]")];
  function show() {
    const current = views.find((view) => location.hash === `#${view.dataset.view}`) ?? views[0];
    for (const view of views) {
      view.hidden = view !== current;
      document.querySelector(`nav [href="#${view.dataset.view}"]`).ariaCurrent = view.hidden ? null : "page";
    }
    document.title = `${current.ariaLabel} · threaded-engine`;
    for (const view of views) view.dispatchEvent(new Event(view.hidden ? "leave" : "enter"));
  }
  window.addEventListener("hashchange", show);
  show();
}
