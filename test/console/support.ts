import type { Locator, Page } from "playwright-core";
import { expect } from "vitest";
import { addToken, type Context } from "../../src/index.js";
import { seriousFindings } from "../support/browser.js";

/** What a user does on the page that `current` gives. */
export function userOf(current: () => Page) {
  const button = (name: string, within: Page | Locator = current()) =>
    within.getByRole("button", { name, exact: true });
  const dialog = () => current().getByRole("dialog");
  const sees = (text: string | RegExp, within: Page | Locator = current()) => within.getByText(text).first().waitFor();
  const isAccessible = async (on = current()) => expect(await seriousFindings(on)).toEqual([]);

  async function signIn(context: Context, on: Page, name: string, role: string) {
    const { token } = await addToken(context, { name, roles: [role] });
    await on.getByLabel("Access token").fill(token);
    await button("Sign in", on).click();
    await button("Sign out", on).waitFor();
  }

  async function act(opener: string, fields: Record<string, string>, confirm = opener) {
    await button(opener).first().click();
    for (const [label, value] of Object.entries(fields)) await dialog().getByLabel(label).fill(value);
    await button(confirm, dialog()).click();
  }

  async function closesWith(text: string | RegExp) {
    // Plain text would match in any case, and so "Erased" would match "Nothing has been erased yet".
    const pattern = typeof text === "string" ? new RegExp(text.replace(/[^\w ]/g, "\\$&")) : text;
    await sees(pattern, dialog().locator(".notice"));
    await button("Close", dialog()).click();
    await dialog().waitFor({ state: "detached" });
  }

  return { button, dialog, sees, isAccessible, signIn, act, closesWith };
}
