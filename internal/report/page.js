"use strict";
for (const ladder of document.querySelectorAll(".ladder")) {
  const select = ladder.querySelector("select");
  const everyEvent = ladder.querySelector("input");
  const filter = () => {
    ladder.classList.toggle("every", everyEvent.checked);
    const chosen = select ? select.value : "";
    for (const row of ladder.querySelectorAll("[data-c]")) {
      row.hidden = chosen !== "" && !row.dataset.c.split(" ").includes(chosen);
    }
  };
  ladder.addEventListener("change", filter);
  // A link to a row must not lead to one that is filtered out or folded.
  ladder.closest("section").addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const row = link && document.getElementById(link.hash.slice(1));
    if (!row) return;
    if (select && row.hidden) select.value = "";
    row.parentElement.open = true;
    filter();
  });
  filter();
}
