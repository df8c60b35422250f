import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { type Browser, chromium, type Page } from "playwright-core";
import { onCleanup } from "./cleanup.js";
import { requireServer } from "./servers.js";

const QUIET = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];

export async function launchBrowser(): Promise<Browser> {
  const browser = await chromium.launch({ executablePath: requireServer("chromium"), args: QUIET });
  onCleanup(() => browser.close());
  return browser;
}

/** A page with cookies of its own. `mishaps` gathers what must never happen on it. */
export async function watchedPage(browser: Browser, origin: string) {
  const context = await browser.newContext({ baseURL: origin, viewport: { width: 1280, height: 800 } });
  const page = await context.newPage();
  const mishaps: string[] = [];
  page.on("request", (request) => {
    if (new URL(request.url()).origin !== origin) mishaps.push(`A request left the origin: ${request.url()}`);
  });
  page.on("pageerror", (error) => mishaps.push(`Uncaught: ${error.stack}`));
  page.on("dialog", (dialog) => void dialog.dismiss().then(() => mishaps.push(`A script ran: ${dialog.message()}`)));
  await page.exposeFunction("onViolation", (what: string) => mishaps.push(`Against the CSP: ${what}`));
  await page.addInitScript(
    "addEventListener('securitypolicyviolation', (event) => onViolation(event.violatedDirective + ' ' + event.blockedURI))",
  );
  return { page, mishaps };
}

/** What axe finds serious or critical in the page as it stands, in the light theme and in the dark. */
export async function seriousFindings(page: Page): Promise<string[]> {
  if (!(await page.evaluate("'axe' in window"))) {
    await page.evaluate(readFileSync(createRequire(import.meta.url).resolve("axe-core/axe.min.js"), "utf8"));
  }
  const findings: string[] = [];
  for (const colorScheme of ["dark", "light"] as const) {
    await page.emulateMedia({ colorScheme });
    // Only colours differ between the themes.
    const options = {
      preload: false,
      resultTypes: ["violations"],
      ...(colorScheme === "dark" && { runOnly: ["color-contrast"] }),
    };
    const violations = await page.evaluate(async (options) => (await axe.run(options)).violations, options);
    for (const { id, impact, nodes } of violations) {
      if (impact !== "serious" && impact !== "critical") continue;
      findings.push(...nodes.map(({ html, failureSummary }) => `${colorScheme} ${id}: ${html} ${failureSummary}`));
    }
  }
  return findings;
}
