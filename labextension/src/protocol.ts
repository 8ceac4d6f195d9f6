/** What the kernel and the browser say to each other. The other side is monarch_kernel/live. */

export const NOTICE = 0;
export const STDOUT = 1;
export const STDERR = 2;
export const TRACE = 3;

/** Consecutive lines that the same ranks printed, joined by newlines. */
export type Block = [
  time: number,
  stream: number,
  level: number,
  cell: number,
  origin: string,
  ranks: number[],
  text: string,
];

export interface Batch {
  /** Counts from 0, which replaces all that came before. */
  number: number;
  settled: Block[];
  /** The newest lines, which other ranks may yet join. They replace the open lines of the last batch. */
  open: Block[];
  /** Whether the log has lines that were never sent. */
  isPartial: boolean;
}

export interface Filter {
  ranks: number[] | null;
  level: number;
  stream: number | null;
  cell: number | null;
  text: string;
  isRegex: boolean;
}

export type State = 'idle' | 'running' | 'waiting' | 'breakpoint' | 'stuck' | 'dead';

export interface Rank {
  rank: number;
  state: State;
  /** As `%monarch status` words it. */
  detail: string;
  host: string;
  pid: number;
  cpuPercent: number | null;
  memoryBytes: number | null;
  gpuBytes: number | null;
}

/** The dimensions of a mesh, outermost first. */
export type Sizes = [label: string, size: number][];

export interface Mesh {
  name: string;
  /** Differs between meshes that have had the same name. */
  key: string;
  sizes: Sizes;
  description: string;
  isCurrent: boolean;
  /** Quoted for a shell. */
  debugCommand: string;
}

/** The panel's requests, each with its arguments and its answer. */
export interface Requests {
  meshes: [{}, Mesh[]];
  ranks: [{ mesh: string }, Rank[]];
  log: [{ mesh: string; reader: string; number: number; filter: Filter }, Batch | null];
  start: [{ size: number | null; name: string | null }, null];
  interrupt: [{ mesh: string }, string | null];
  stacks: [{ mesh: string }, string];
  restart: [{ mesh: string; ranks: number[] | null }, null];
  stop: [{ mesh: string }, null];
}
