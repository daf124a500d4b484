// The server renders and escapes the pages. This script drives the step slider and polls the indexing status.
"use strict";

const STEP_MILLISECONDS = 125;
const POLL_MILLISECONDS = 700;

function setUpEpisode(episode) {
  const slider = episode.querySelector("input[type=range]");
  const button = episode.querySelector("[data-play]");
  const tracks = [...episode.querySelectorAll("[data-steps]")].map((node) => [node, JSON.parse(node.dataset.steps)]);
  let timer = null;

  function showStep() {
    const step = slider.valueAsNumber;
    episode.querySelector("output").textContent = Number(episode.dataset.start) + step;
    for (const [node, values] of tracks) {
      node.classList.toggle("absent", !values[step]);
      if (!(node instanceof HTMLImageElement)) node.textContent = values[step] ?? "";
      else if (values[step]) node.src = values[step];
    }
    for (const cursor of episode.querySelectorAll("[data-cursor]")) {
      cursor.setAttribute("transform", `translate(${(100 * step) / Math.max(1, slider.max)})`);
    }
  }

  function showNextStep() {
    if (![...episode.querySelectorAll("img")].every((image) => image.complete)) return;
    slider.value = (slider.valueAsNumber + 1) % (Number(slider.max) + 1);
    showStep();
  }

  slider.addEventListener("input", showStep);
  button.addEventListener("click", () => {
    timer = timer ? clearInterval(timer) : setInterval(showNextStep, STEP_MILLISECONDS);
    button.textContent = timer ? "Pause" : "Play";
  });
  showStep();
}

async function pollIndexingStatus() {
  for (let url; (url = document.getElementById("status")?.dataset.poll) !== undefined; ) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const response = await fetch(url).catch(() => null);
    if (!response) return void (document.getElementById("status").textContent = "The viewer has stopped.");
    if (document.querySelector("[data-waiting]") && response.status !== 202) return location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.getElementById("status")) return;
    for (const updated of page.querySelectorAll("[id]")) {
      const old = document.getElementById(updated.id);
      if (old && !old.isEqualNode(updated)) old.replaceWith(updated);
    }
  }
}

document.addEventListener("keydown", (event) => {
  const relation = { ArrowLeft: "prev", ArrowRight: "next" }[event.key];
  const isPlain = !(event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) && event.target === document.body;
  if (relation && isPlain) document.querySelector(`a[rel=${relation}]`)?.click();
});
document.querySelectorAll(".episode").forEach(setUpEpisode);
pollIndexingStatus();
