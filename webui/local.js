// Keeps small values in the browser. Each has its own key, so a tab that changes one cannot undo another's.

const PREFIX = "llmsrv.1.";

function shelf(storage) {
  const unsaved = new Map(); // where storage is blocked or full
  return {
    get(name) {
      try {
        return unsaved.has(name) ? unsaved.get(name) : JSON.parse(storage().getItem(PREFIX + name));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        if (value == null) storage().removeItem(PREFIX + name);
        else storage().setItem(PREFIX + name, JSON.stringify(value));
        unsaved.delete(name);
      } catch {
        unsaved.set(name, value);
      }
    },
  };
}

export const lasting = shelf(() => localStorage);
export const thisTab = shelf(() => sessionStorage);
