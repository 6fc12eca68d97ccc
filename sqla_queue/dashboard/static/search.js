// One request searches a bounded stretch of the jobs. This asks for the next ones, until the page is
// full, the jobs run out, or the visitor stops it. Without it, "Search further" takes one step.
"use strict";

document.addEventListener("DOMContentLoaded", () => {
  const PAGE_SIZE = 50;
  const found = () => document.getElementById("found");
  const further = () => found()?.querySelector("a[data-further]");
  let search = null;

  // New rows only ever go below those that are shown, so nothing moves under the pointer.
  function add(fresh) {
    const rows = found().querySelector("tbody");
    if (rows === null) return found().replaceChildren(...fresh.childNodes);
    rows.append(...fresh.querySelectorAll("tbody tr"));
    found().querySelector("footer").replaceWith(fresh.querySelector("footer"));
  }

  async function goOn() {
    const { signal } = (search = new AbortController());
    const most = found().querySelectorAll("tbody tr").length + PAGE_SIZE;
    found().ariaBusy = "true";
    try {
      while (further() && found().querySelectorAll("tbody tr").length < most) {
        const response = await fetch(further().href, { signal });
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        // If the answer is an error, the link stays, and following it shows what is wrong.
        if (page.getElementById("found") === null) return (search = null);
        add(page.getElementById("found"));
        showChoice();
      }
    } catch {
      if (!signal.aborted) search = null;
    } finally {
      found().ariaBusy = "false";
    }
  }

  found()?.addEventListener("click", (event) => {
    if (event.target.matches("[data-stop]")) search.abort();
    if (event.target === further() && search !== null) {
      event.preventDefault();
      goOn();
    }
  });
  if (further()) goOn();
});
