import { type ComponentChildren, createContext, type JSX } from "preact";
import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Permission } from "../../src/server/api/index.js";
import { Revision } from "../api/use-load.js";
import { useSession } from "../session.js";
import { Icon, type IconName } from "../ui/icon.js";
import { Failure } from "../ui/loaded.js";
import { Notice, type Tone } from "../ui/parts.js";

export interface Attempt {
  /** What goes into the journal. */
  grounds: { reason: string; case: string | undefined };
  form: FormData;
  /** Shows how the work is going. The work is then the server's, and the dialog may be closed. */
  show(progress: JSX.Element): void;
  /** Aborted when the dialog closes. */
  signal: AbortSignal;
}

export interface Stage {
  confirm: string;
  danger?: boolean;
  run(attempt: Attempt): Promise<Outcome>;
}

export interface Action extends Stage {
  /** Of the button that opens it. */
  label: string;
  icon?: IconName;
  needs: Permission;
  title: string;
  about: ComponentChildren;
  /** For where the server records no reason. */
  asksNothing?: boolean;
  case?: "required" | { fixed: string };
  fields?: ComponentChildren;
}

export interface Outcome {
  tone: Tone;
  title: string;
  text?: string | undefined;
  body?: ComponentChildren;
  /** Nothing was changed, so the form can be gone back to. */
  tentative?: boolean;
  /** A further step, behind a box that must be ticked. */
  next?: Stage & { acknowledge: string };
  /** Once the dialog is closed. */
  afterwards?(): void;
}

const Open = createContext<(action: Action) => void>(() => {});

/** Holds the dialog above the page, which is read again under it. */
export function Actions({ children }: { children: ComponentChildren }): JSX.Element {
  const [action, setAction] = useState<Action>();
  const [revision, setRevision] = useState(0);
  return (
    <Open.Provider value={setAction}>
      <Revision.Provider value={revision}>{children}</Revision.Provider>
      {action && (
        <Dialog action={action} onChange={() => setRevision((last) => last + 1)} onClose={() => setAction(undefined)} />
      )}
    </Open.Provider>
  );
}

/** Absent for a role that may not do it. */
export function ActionButton({ action, look }: { action: Action; look?: string }): JSX.Element | null {
  const open = useContext(Open);
  if (!useSession().may(action.needs)) return null;
  return (
    <button type="button" class={look} aria-haspopup="dialog" onClick={() => open(action)}>
      {action.icon && <Icon name={action.icon} />}
      {action.label}
    </button>
  );
}

function Dialog({ action, onChange, onClose }: { action: Action; onChange(): void; onClose(): void }): JSX.Element {
  const dialog = useRef<HTMLDialogElement>(null);
  const leave = useRef<HTMLButtonElement>(null);
  const [closed] = useState(() => new AbortController());
  const [busy, setBusy] = useState(false);
  const [progress, show] = useState<JSX.Element>();
  const [outcome, setOutcome] = useState<Outcome>();
  const [error, setError] = useState<Error>();
  const stage = outcome ? outcome.next : progress ? undefined : action;
  const locked = busy && !progress;

  useLayoutEffect(() => {
    dialog.current?.showModal();
    return () => closed.abort();
  }, [closed]);
  // Never on a button that destroys: a second Enter must do no harm.
  useLayoutEffect(() => {
    if (!outcome && !progress) return;
    leave.current?.focus({ preventScroll: true });
    dialog.current?.scrollTo(0, 0);
  }, [outcome, progress === undefined]);

  const submit = async (event: Event): Promise<void> => {
    event.preventDefault();
    if (busy || !stage) return;
    const form = new FormData(event.currentTarget as HTMLFormElement);
    const text = (name: string): string => String(form.get(name) ?? "").trim();
    const fixed = typeof action.case === "object" ? action.case.fixed : undefined;
    const grounds = { reason: text("reason"), case: fixed ?? (text("case") || undefined) };
    setBusy(true);
    setError(undefined);
    await stage.run({ grounds, form, show, signal: closed.signal }).then(setOutcome, setError);
    show(undefined);
    setBusy(false);
    onChange();
  };
  const back = (): void => {
    setOutcome(undefined);
    setError(undefined);
  };
  const close = (): void => {
    if (progress) onChange();
    onClose();
    outcome?.afterwards?.();
  };

  return (
    <dialog ref={dialog} aria-labelledby="dialog-title" onClose={close} onCancel={(e) => locked && e.preventDefault()}>
      <form onSubmit={submit}>
        <h2 id="dialog-title">{action.title}</h2>
        <div class="stack" hidden={stage !== action}>
          <p class="muted">{action.about}</p>
          {!action.asksNothing && <Grounds action={action} />}
          {action.fields}
        </div>
        <div class="stack" role="status">
          {progress ?? (outcome && <Result outcome={outcome} />)}
        </div>
        <footer>
          {outcome?.next && (
            // The key clears the tick, which must not carry over from one step to the next.
            <label key={outcome.next.acknowledge} class="check">
              <input type="checkbox" required />
              {outcome.next.acknowledge}
            </label>
          )}
          {error && <Failure error={error} title="That did not succeed" />}
          <div class="buttons">
            {outcome?.tentative && !busy && (
              <button type="button" class="quiet" onClick={back}>
                Back
              </button>
            )}
            <button type="button" ref={leave} aria-disabled={locked} onClick={() => locked || dialog.current?.close()}>
              {stage ? "Cancel" : "Close"}
            </button>
            {stage && (
              <button type="submit" class={stage.danger ? "primary danger" : "primary"} aria-disabled={busy}>
                {busy && <span class="spinner" />}
                {stage.confirm}
              </button>
            )}
          </div>
        </footer>
      </form>
    </dialog>
  );
}

function Grounds({ action }: { action: Action }): JSX.Element {
  const text = {
    maxLength: 2000,
    pattern: ".*\\S.*",
    autocomplete: "off",
    dir: "auto",
    "aria-describedby": "dialog-kept",
  } as const;
  return (
    <>
      <label class="field">
        Reason
        <input name="reason" required {...text} />
      </label>
      {typeof action.case !== "object" && (
        <label class="field">
          {action.case ? "Case" : "Case (optional)"}
          <input name="case" required={action.case === "required"} {...text} />
        </label>
      )}
      <p id="dialog-kept" class="caution fine">
        <Icon name="warning" />
        What you type here is kept in the journal under your name, and can outlast an erasure. Leave out personal
        details.
      </p>
    </>
  );
}

function Result({ outcome: { tone, title, text, body } }: { outcome: Outcome }): JSX.Element {
  return (
    <>
      <Notice tone={tone} title={title}>
        {text && <p>{text}</p>}
      </Notice>
      {body}
    </>
  );
}
