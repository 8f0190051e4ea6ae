// What outlasts a reload. A browser may forbid storage or run out of it, and then nothing does.

/** A value that lasts until the tab closes. */
export const tabItem = (name) => item(() => sessionStorage, name);

/** A value that is written to disk, where any later server at this address can read it. */
export const lastingItem = (name) => item(() => localStorage, name);

function item(storage, name) {
  const key = `leadout.${name}`;
  return {
    read: () => ifAllowed(() => storage().getItem(key)) ?? "",
    write(text) {
      ifAllowed(() => (text ? storage().setItem(key, text) : storage().removeItem(key)));
    },
  };
}

function ifAllowed(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
