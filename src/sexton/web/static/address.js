// The part of the address after "#" says all that a view shows, so that it can be bookmarked.

// Such as #group/fit?state=failed, whose name is "group" and whose word is "fit".
export function here() {
  const [, name, word, query] = location.hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)$/s);
  const decoded = new URLSearchParams(`word=${word.replaceAll("+", "%2B")}`).get("word");
  return { name, word: decoded, query: new URLSearchParams(query) };
}

// Empty values are left out.
export const queryOf = (values) =>
  new URLSearchParams([...(values.entries?.() ?? Object.entries(values))].filter(([, v]) => v));

// The present address, with these parts of its query changed.
export function changed(values) {
  const query = queryOf({ ...Object.fromEntries(here().query), ...values });
  return `${location.hash.split("?")[0] || "#"}${query.size ? "?" : ""}${query}`;
}

export const change = (values) => history.replaceState(history.state, "", changed(values));

// Calls `show` now and for each new address. Escape goes back to the view before, or else home.
export function follow(show) {
  let depth = -1;
  function arrive() {
    depth = history.state?.depth ?? depth + 1;
    history.replaceState({ depth }, "");
    show();
  }
  window.addEventListener("hashchange", () => {
    arrive();
    document.querySelector("main").focus({ preventScroll: true });
    scrollTo(0, 0);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || document.querySelector("dialog[open]") || !location.hash) return;
    if (event.target.type === "search" && event.target.value) return; // the browser clears it
    event.preventDefault();
    if (depth > 0) return history.back();
    history.replaceState({ depth }, "", "#");
    window.dispatchEvent(new HashChangeEvent("hashchange"));
  });
  arrive();
}
