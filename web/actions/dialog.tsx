import { type ComponentChildren, createContext, type JSX } from "preact";
import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Permission } from "../../src/server/api/index.js";
import { sentence } from "../base/format.js";
import { useSession } from "../base/session.js";
import { Revision } from "../base/use-load.js";
import { Icon, type IconName } from "../ui/icon.js";
import { Failure } from "../ui/loaded.js";
import { Notice, type Tone } from "../ui/parts.js";

/** What an action gets when the user confirms it. */
export interface Submission {
  /** What goes into the journal. */
  reasonAndCase: { reason: string; case: string | undefined };
  form: FormData;
  /** Shows how the work is going. The work is then the server's, and the dialog may be closed. */
  show(progress: JSX.Element): void;
  /** Aborted when the dialog closes. */
  signal: AbortSignal;
}

/** One confirmation in a dialog: the label of its button, and what that does. */
export interface ActionStep {
  confirm: string;
  danger?: boolean;
  run(submission: Submission): Promise<Outcome>;
}

/** Something that a user can do, through a dialog that explains it and asks for a reason. */
export interface Action extends ActionStep {
  /** The text of the button that opens the dialog. */
  label: string;
  icon?: IconName;
  needs: Permission;
  title: string;
  /** What it acts on, where the title does not say. */
  subject?: JSX.Element;
  about: ComponentChildren;
  /** Set where the server records no reason, so that the dialog asks for none. */
  noReason?: boolean;
  case?: "required" | { fixed: string };
  fields?: ComponentChildren;
}

/** What the dialog shows once a step has run. */
export interface Outcome {
  tone: Tone;
  title: string;
  text?: string | undefined;
  body?: ComponentChildren;
  /** Nothing was changed, so the form can be gone back to. */
  tentative?: boolean;
  /** A further step, behind a box that must be ticked. */
  next?: ActionStep & { acknowledge: string };
  /** Runs once the reader has closed the dialog, or dismissed the outcome that came after that. */
  afterwards?(): void;
}

const OpenAction = createContext<(action: Action) => void>(() => {});

/** Shows the open action's dialog above the page, and has the page load again after each step. */
export function Actions({ children }: { children: ComponentChildren }): JSX.Element {
  const [action, setAction] = useState<Action>();
  const [revision, setRevision] = useState(0);
  const [late, setLate] = useState<Outcome>();
  const dismiss = (
    <button
      type="button"
      class="small"
      onClick={() => {
        setLate(undefined);
        late?.afterwards?.();
      }}
    >
      Dismiss
    </button>
  );
  return (
    <OpenAction.Provider value={setAction}>
      <div class="stack" role="status">
        {late && <Result outcome={late} action={dismiss} />}
      </div>
      <Revision.Provider value={useContext(Revision) + revision}>{children}</Revision.Provider>
      {action && (
        <Dialog
          action={action}
          onChange={() => setRevision((last) => last + 1)}
          onLate={setLate}
          onClose={() => setAction(undefined)}
        />
      )}
    </OpenAction.Provider>
  );
}

/** Opens an action's dialog. It is not shown to a role that may not do the action. */
export function ActionButton({ action, look }: { action: Action; look?: string }): JSX.Element | null {
  const open = useContext(OpenAction);
  if (!useSession().may(action.needs)) return null;
  return (
    <button type="button" class={look} aria-haspopup="dialog" onClick={() => open(action)}>
      {action.icon && <Icon name={action.icon} />}
      {action.label}
    </button>
  );
}

interface DialogProps {
  action: Action;
  onChange(): void;
  /** Gets the outcome of a step that ended after the dialog was closed. */
  onLate(outcome: Outcome): void;
  onClose(): void;
}

/** It can always be closed: a request may hang for minutes, and Pause is behind it. */
function Dialog({ action, onChange, onLate, onClose }: DialogProps): JSX.Element {
  const dialog = useRef<HTMLDialogElement>(null);
  const leave = useRef<HTMLButtonElement>(null);
  const [closed] = useState(() => new AbortController());
  const [busy, setBusy] = useState(false);
  const [progress, show] = useState<JSX.Element>();
  const [outcome, setOutcome] = useState<Outcome>();
  const [error, setError] = useState<Error>();
  const step = outcome ? outcome.next : progress ? undefined : action;
  const awaitingAnswer = busy && !progress;

  useLayoutEffect(() => {
    dialog.current?.showModal();
    return () => closed.abort();
  }, [closed]);
  // The focus never lands on a button that destroys: a second Enter must do no harm.
  useLayoutEffect(() => {
    if (!outcome && !progress) return;
    leave.current?.focus({ preventScroll: true });
    dialog.current?.scrollTo(0, 0);
  }, [outcome, progress === undefined]);

  // The page behind lists the work from when it begins.
  useLayoutEffect(() => {
    if (progress) onChange();
  }, [progress === undefined]);

  const submit = async (event: Event): Promise<void> => {
    event.preventDefault();
    if (busy || !step) return;
    const form = new FormData(event.currentTarget as HTMLFormElement);
    const text = (name: string): string => String(form.get(name) ?? "").trim();
    const fixed = typeof action.case === "object" ? action.case.fixed : undefined;
    const reasonAndCase = { reason: text("reason"), case: fixed ?? (text("case") || undefined) };
    setBusy(true);
    setError(undefined);
    try {
      const ended = await step.run({ reasonAndCase, form, show, signal: closed.signal });
      if (!closed.signal.aborted) setOutcome(ended);
      else if (!ended.tentative) onLate({ ...ended, title: `${action.label}: ${ended.title}` });
    } catch (error) {
      if (!closed.signal.aborted) setError(error as Error);
      else if (error !== closed.signal.reason)
        onLate({ tone: "bad", title: `${action.label} did not succeed`, text: sentence((error as Error).message) });
    }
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
    <dialog ref={dialog} aria-labelledby="dialog-title" onClose={close}>
      <form onSubmit={submit}>
        <h2 id="dialog-title">{action.title}</h2>
        <div class="stack" hidden={step !== action}>
          {action.subject}
          <p class="muted">{action.about}</p>
          {!action.noReason && <ReasonFields action={action} />}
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
          {awaitingAnswer && (
            <p class="muted fine">
              This has been sent. Closing does not stop it, and its result will show on the page.
            </p>
          )}
          {error && <Failure error={error} title="That did not succeed" />}
          <div class="buttons">
            {outcome?.tentative && !busy && (
              <button type="button" class="quiet" onClick={back}>
                Back
              </button>
            )}
            <button type="button" ref={leave} onClick={() => dialog.current?.close()}>
              {step && !busy ? "Cancel" : "Close"}
            </button>
            {step && (
              <button type="submit" class={step.danger ? "primary danger" : "primary"} aria-disabled={busy}>
                {busy && <span class="spinner" />}
                {step.confirm}
              </button>
            )}
          </div>
        </footer>
      </form>
    </dialog>
  );
}

function ReasonFields({ action }: { action: Action }): JSX.Element {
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

function Result({ outcome, action }: { outcome: Outcome; action?: JSX.Element }): JSX.Element {
  const { tone, title, text, body } = outcome;
  return (
    <>
      <Notice tone={tone} title={title} action={action}>
        {text && <p>{text}</p>}
      </Notice>
      {body}
    </>
  );
}
