// Keeps conversations and settings in this browser. Conversations go to IndexedDB, since they may hold pictures.

const VERSION = 1; // of the database, and in the name of each small value
const STORE = "conversations";

let database = null;

/** Each is { id, title, savedAt, turns }. The latest comes first. */
export async function loadConversations() {
  const all = await inStore("readonly", (store) => store.getAll());
  return all.sort((first, second) => second.savedAt - first.savedAt);
}

export const saveConversation = (conversation) => inStore("readwrite", (store) => store.put(conversation));
export const deleteConversation = (id) => inStore("readwrite", (store) => store.delete(id));

/** `place` is "localStorage" or, for what belongs to this tab, "sessionStorage". */
export function recall(place, name) {
  try {
    return JSON.parse(window[place].getItem(`baton-${VERSION}-${name}`));
  } catch {
    return null; // The browser blocks storage.
  }
}

export function remember(place, name, value) {
  try {
    window[place].setItem(`baton-${VERSION}-${name}`, JSON.stringify(value));
  } catch {
    // The browser blocks storage, which saving a conversation reports.
  }
}

async function inStore(mode, ask) {
  database ??= await new Promise((resolve, reject) => {
    const opening = indexedDB.open("baton", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = database.transaction(STORE, mode);
  const request = ask(transaction.objectStore(STORE));
  transaction.commit(); // at once, since the page may be closing
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
