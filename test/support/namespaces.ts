import type { RunnableConfig } from "@langchain/core/runnables";
import type { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";

/** The saver as an application has it that files each agent's checkpoints under a namespace of its own. */
export function underNamespace(saver: PostgresSaver, root: string): PostgresSaver {
  const moved = (config: RunnableConfig, move: (namespace: string) => string) => ({
    ...config,
    configurable: { ...config.configurable, checkpoint_ns: move(config.configurable?.checkpoint_ns ?? "") },
  });
  const stored = (config: RunnableConfig) => moved(config, (namespace) => (namespace ? `${root}|${namespace}` : root));
  const seen = (config: RunnableConfig) => moved(config, (namespace) => namespace.slice(root.length + 1));
  return Object.assign(Object.create(saver), {
    async getTuple(config) {
      const tuple = await saver.getTuple(stored(config));
      return (
        tuple && { ...tuple, config: seen(tuple.config), parentConfig: tuple.parentConfig && seen(tuple.parentConfig) }
      );
    },
    put: async (config, ...rest) => seen(await saver.put(stored(config), ...rest)),
    putWrites: (config, ...rest) => saver.putWrites(stored(config), ...rest),
  });
}
