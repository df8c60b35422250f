import { AsyncLocalStorage } from "node:async_hooks";

type Cleanup = () => unknown;

const innerScope = new AsyncLocalStorage<Cleanup[]>();
const outerScope: Cleanup[] = [];

/** Runs `cleanup` when the current test ends, or the file if no test is running. The newest runs first. */
export function onCleanup(cleanup: Cleanup): void {
  (innerScope.getStore() ?? outerScope).push(cleanup);
}

/** Runs `work`, then the clean-ups that it registered. */
export async function withCleanup<T>(work: () => Promise<T>): Promise<T> {
  const scope: Cleanup[] = [];
  try {
    return await innerScope.run(scope, work);
  } finally {
    await cleanUp(scope);
  }
}

export async function cleanUp(scope = outerScope): Promise<void> {
  const errors: unknown[] = [];
  for (const cleanup of scope.splice(0).reverse()) {
    try {
      await cleanup();
    } catch (error) {
      errors.push(error);
    }
  }
  if (errors.length > 0) throw errors[0];
}
