/** One mesh in the panel: its ranks and its log, which it keeps asking the kernel for. */

import type { Kernel } from '@jupyterlab/services';

import type { Filter, Mesh, Rank, State } from '../protocol';
import { element, setText } from '../view/dom';
import { NO_FILTER } from '../view/filters';
import { RankGrid } from '../view/grid';
import { LogView } from '../view/logview';
import { nameRanks } from '../view/selector';
import { LogStore } from '../view/store';
import { ask, sleep } from './channel';

const MOST_CARDS = 8;
const RETRY_MS = 1000;

export class MeshView {
  readonly node: HTMLElement;
  private readonly description = element('div', 'monarch-description');
  private readonly stopped = element('span', '');
  private readonly banner = element('div', 'monarch-banner', { hidden: true }, this.stopped);
  private readonly store = new LogStore();
  private readonly grid: RankGrid;
  private readonly log: LogView;
  private ranks: Rank[] = [];
  /** Names the kernel's place in the log. A new one starts afresh. Null while nobody is looking. */
  private reader: string | null = null;

  constructor(
    readonly kernel: Kernel.IKernelConnection,
    public mesh: Mesh,
    debug: (mesh: Mesh) => void,
  ) {
    this.grid = new RankGrid(MOST_CARDS, ({ rank, state }, event) =>
      state === 'breakpoint' ? debug(this.mesh) : this.log.filters.toggleRank(rank, event.shiftKey),
    );
    this.log = new LogView(this.store, mesh.sizes, NO_FILTER, {
      onFilter: filter => this.grid.choose(filter.ranks ?? []),
      onSearch: filter => void this.readLog(filter),
    });
    const button = element('button', 'jp-mod-styled jp-mod-accept', { type: 'button' }, 'Debug in a terminal');
    button.onclick = () => debug(this.mesh);
    this.banner.append(button);
    const ranks = element('div', 'monarch-section', {}, this.description, this.grid.node, this.banner);
    this.node = element('div', 'monarch-mesh', {}, ranks, element('h3', '', {}, 'Log'), this.log.node);
  }

  ranksIn(...states: State[]): number[] {
    return this.ranks.filter(rank => states.includes(rank.state)).map(rank => rank.rank);
  }

  get size(): number {
    return this.ranks.length;
  }

  async refresh(mesh: Mesh): Promise<void> {
    this.mesh = mesh;
    setText(this.description, mesh.description);
    if (this.reader === null) {
      void this.readLog(this.log.filters.filter);
    }
    this.ranks = await ask(this.kernel, 'ranks', { mesh: mesh.key });
    this.grid.show(this.ranks);
    const stopped = this.ranksIn('breakpoint');
    this.banner.hidden = !stopped.length;
    setText(this.stopped, `${nameRanks(stopped)} at a breakpoint`);
  }

  /** Each of these ends the ranks' cell. If the notebook is at the debugger's prompt, it would go on waiting there. */
  async endCell(action: 'interrupt' | 'restart' | 'stop', options: { ranks?: number[] | null } = {}): Promise<void> {
    const wasStopped = this.ranksIn('breakpoint').length > 0;
    await ask(this.kernel, action, { mesh: this.mesh.key, ...options });
    if (wasStopped && this.kernel.hasPendingInput) {
      await this.kernel.interrupt();
    }
  }

  /** Until the next refresh. */
  rest(): void {
    this.reader = null;
  }

  dispose(): void {
    this.rest();
    this.log.dispose();
    this.node.remove();
  }

  /** The next batch is asked for when the last has arrived, so a slow page is never sent more than it can take. */
  private async readLog(filter: Filter): Promise<void> {
    const reader = (this.reader = Math.random().toString(36).slice(2));
    let number = 0;
    while (reader === this.reader) {
      // Why it failed is shown by the panel, whose own request fails too.
      const request = ask(this.kernel, 'log', { mesh: this.mesh.key, reader, number, filter });
      const batch = await request.catch(() => sleep(RETRY_MS));
      if (batch && reader === this.reader) {
        this.store.add(batch);
        this.log.update();
        number = batch.number + 1;
      }
    }
  }
}
