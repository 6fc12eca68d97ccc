// Which jobs are ticked.
//
// After Back, a browser would put ticks back by position, on other jobs. So the boxes opt out of
// that, and the ticked ids are kept with the page's entry in the history.
"use strict";

const chosen = new Set(history.state?.chosen);
const boxes = () => all("input[type=checkbox][name=job]");

function isChanged(field) {
  if (!field.options) return field.value !== field.defaultValue;
  return field.selectedIndex !== Math.max(0, [...field.options].findIndex((each) => each.defaultSelected));
}

function showChoice() {
  for (const box of boxes()) box.checked = chosen.has(box.value);
  for (const box of all("[data-select-all]")) box.checked = chosen.size > 0 && boxes().every((each) => each.checked);
  for (const button of all("[data-needs-selection]")) button.disabled = chosen.size === 0;
  const unseen = chosen.size - boxes().filter((box) => box.checked).length;
  for (const label of all("[data-selection]")) {
    label.textContent = `${chosen.size} selected${unseen ? `, ${unseen} not on this page` : ""}`;
  }
  // "All matching" means the search that was made, which may not be the one in the form.
  const isUnsearched = all("[role=search] :is(input, select)").some(isChanged);
  for (const button of all("button[name=matching]")) button.disabled = isUnsearched;
  for (const label of all("[data-matching]")) label.textContent = isUnsearched ? "Search first" : "All matching";
}

function choose(ids, isChosen) {
  for (const id of ids) isChosen ? chosen.add(id) : chosen.delete(id);
  history.replaceState({ chosen: [...chosen] }, "");
  showChoice();
}

document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-select-all]")) choose(target.checked ? boxes().map((box) => box.value) : chosen, target.checked);
  else if (boxes().includes(target)) choose([target.value], target.checked);
  else showChoice();
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-select-none]")) choose(chosen, false);
});

document.addEventListener("DOMContentLoaded", showChoice);
addEventListener("pageshow", showChoice); // by now the browser has put back what was typed

// New jobs may have pushed a ticked one off the page.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.id !== "choice") return;
  formData.delete("job");
  for (const id of chosen) formData.append("job", id);
}, { capture: true });
