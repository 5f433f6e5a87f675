const cards = [...document.querySelectorAll("#features details")];
document.querySelector("input").oninput = ({target}) => cards.forEach(card => {
  const summary = card.firstElementChild.textContent.toLowerCase();
  card.hidden = !summary.includes(target.value.toLowerCase());
});
onhashchange = () => cards.forEach(card => card.open ||= location.hash == "#" + card.id);
