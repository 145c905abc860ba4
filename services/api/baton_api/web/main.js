// Starts both views, and switches between them. The address says which is shown, so that it can be bookmarked.

import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { noteStatus } from "./models.js";
import { watchPipeline } from "./pipeline.js";

const VIEWS = ["chat", "pipeline"];

function show(chosen) {
  for (const view of VIEWS) {
    byId(view).hidden = view !== chosen;
    byId(`${view}-tab`).setAttribute("aria-selected", view === chosen);
    byId(`${view}-tab`).tabIndex = view === chosen ? 0 : -1;
  }
}

function choose(view) {
  if (byId(view).hidden) history.pushState(null, "", `#/${view}`); // With no slash it would name an element, and focus it.
  show(view);
  byId(`${view}-tab`).focus();
}

for (const [index, view] of VIEWS.entries()) {
  byId(`${view}-tab`).onclick = () => choose(view);
  byId(`${view}-tab`).onkeydown = ({ key }) => ["ArrowLeft", "ArrowRight"].includes(key) && choose(VIEWS[1 - index]);
}
window.onhashchange = () => show(location.hash === "#/pipeline" ? "pipeline" : "chat");
window.onhashchange();

startChat();
watchPipeline(noteStatus);
