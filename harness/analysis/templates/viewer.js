// Two cells' answers to one prompt, round by round. viewer.py describes the data. Text is only ever set as text.
{
  const { texts, answers, datasets } = JSON.parse(document.getElementById("viewer-data").textContent);
  const viewer = document.getElementById("viewer");
  const [left, right, prompt] = ["left", "right", "prompt"].map((name) => document.getElementById(`viewer-${name}`));
  const cells = datasets.flatMap((dataset) => dataset.cells.map((cell) => ({ ...cell, dataset })));
  let dataset;

  const span = (kind, text) => Object.assign(document.createElement("span"), { className: kind, textContent: text });
  const fill = (select, entries) => select.replaceChildren(...entries.map(([text, value]) => new Option(text, value)));

  function show(select) {
    const pane = select.closest(".pane");
    const [output, caption] = [pane.querySelector("pre"), pane.querySelector("p")];
    const cell = cells[select.value];
    const found = cell?.answers[prompt.value];
    output.replaceChildren();
    output.hidden = !found;
    caption.textContent = cell ? "This cell kept no rounds for this prompt." : "";
    if (!found) return;
    const [answer, steps] = [answers[found[0]].map((index) => texts[index]), found[1]];
    const rounds = Array.from({ length: steps.length / 2 }, (_, index) => steps.slice(2 * index, 2 * index + 2));
    const emitted = rounds.reduce((sum, [accepted, rejected]) => sum + accepted + (rejected >= 0), 0);
    let at = answer.length - emitted;
    const take = (count) => answer.slice(at, (at += count)).join("");
    output.append(span("prefill", answer.slice(0, at).join("")));
    rounds.forEach(([accepted, rejected], index) => {
      const round = span("round", "");
      round.title = `Round ${index}: ${accepted} accepted`;
      if (accepted) round.append(span("accepted", take(accepted)));
      if (rejected > 0) round.append(span("rejected", texts[rejected].replaceAll("\n", "↵")));
      if (rejected >= 0) round.append(span("bonus", take(1)));
      output.append(round);
    });
    // Neighbours differ in colour, so that each round's drafted tokens can be told from the next one's.
    output.querySelectorAll(".accepted").forEach((each, index) => each.classList.toggle("other", index % 2 === 1));
    caption.textContent = `${emitted} tokens in ${rounds.length} rounds: ${(emitted / rounds.length).toFixed(2)} a round.`;
  }

  function update() {
    if (dataset !== cells[left.value].dataset) {
      dataset = cells[left.value].dataset;
      const others = cells.flatMap((cell, index) => (cell.dataset === dataset ? [[cell.name, index]] : []));
      fill(right, [...others, ["nothing", -1]]);
      right.value = others.findLast(([, index]) => index !== Number(left.value))?.[1] ?? -1;
      fill(prompt, dataset.prompts.map(({ name }, index) => [name, index]));
      const { length } = dataset.prompts;
      document.getElementById("viewer-note").textContent =
        length < dataset.total ? `The page holds ${length} of ${dataset.total} requests. results.tokens gives any that kept its rounds.` : "";
    }
    const question = document.getElementById("viewer-question");
    question.textContent = dataset.prompts[prompt.value]?.text ?? "";
    question.hidden = !question.textContent;
    [left, right].forEach(show);
  }

  function step(by) {
    prompt.selectedIndex = (prompt.selectedIndex + by + prompt.length) % prompt.length;
    update();
  }

  fill(left, cells.map(({ name }, index) => [name, index]));
  viewer.addEventListener("change", update);
  for (const button of viewer.querySelectorAll("button")) button.addEventListener("click", () => step(Number(button.value)));
  viewer.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by || event.altKey || event.metaKey) return;
    event.preventDefault();
    step(by);
  });
  update();
}
