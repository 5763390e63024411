// Keeps values while this tab is open: across a reload, and a visit to another page.

export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`tgi-py.${name}`));
  } catch {
    return null; // the browser blocks storage
  }
}

/** Returns false if the browser blocks storage, or has too little of it. */
export function save(name, value) {
  try {
    sessionStorage.removeItem(`tgi-py.${name}`); // an outdated value is worse than none
    sessionStorage.setItem(`tgi-py.${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
