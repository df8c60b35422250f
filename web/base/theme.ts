const KEY = "coldthread-theme";

export function isDark(): boolean {
  const chosen = document.documentElement.dataset.theme;
  return chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

export function restoreTheme(): void {
  withStorage((storage) => {
    const chosen = storage.getItem(KEY);
    if (chosen) document.documentElement.dataset.theme = chosen;
  });
}

export function switchTheme(): void {
  const theme = isDark() ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  withStorage((storage) => storage.setItem(KEY, theme));
}

function withStorage(use: (storage: Storage) => void): void {
  try {
    use(localStorage);
  } catch (error) {
    // Storage that is blocked or full only means that the next visit follows the system's theme.
    if (!(error instanceof DOMException)) throw error;
  }
}
