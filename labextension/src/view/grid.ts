/** The ranks of a mesh, each as a tile in the colour of its state. */

import type { Rank, State } from '../protocol';
import { element, setText } from './dom';

const STATES: Record<State, string> = {
  idle: 'idle',
  running: 'running',
  waiting: 'waiting in a collective',
  breakpoint: 'at a breakpoint',
  stuck: 'did not stop',
  dead: 'dead',
};

export class RankGrid {
  private readonly tiles = element('div', 'monarch-tiles', { role: 'group', ariaLabel: 'Ranks' });
  private readonly legend = element('div', 'monarch-legend');
  readonly node = element('div', 'monarch-grid', { hidden: true }, this.tiles, this.legend);
  private ranks: Rank[] = [];
  private chosen: number[] = [];

  constructor(
    /** Up to this many ranks get a card with their figures. Beyond, those are in the tooltips. */
    private readonly mostCards: number,
    private readonly onClick: (rank: Rank, event: MouseEvent) => void,
  ) {}

  show(ranks: Rank[]): void {
    const hasCards = ranks.length <= this.mostCards;
    if (ranks.length !== this.ranks.length) {
      this.tiles.replaceChildren(...ranks.map((_, index) => this.makeTile(index, hasCards)));
    }
    this.ranks = ranks;
    this.node.hidden = !ranks.length;
    this.node.classList.toggle('monarch-mod-cards', hasCards);
    ranks.forEach((rank, index) => {
      const tile = this.tiles.children[index] as HTMLElement;
      const usage = describeUsage([rank]);
      tile.dataset.state = rank.state;
      tile.ariaLabel = `Rank ${rank.rank}: ${rank.detail}`;
      tile.title = [tile.ariaLabel, `${rank.host}, pid ${rank.pid}`, ...usage].join('\n');
      tile.style.setProperty('--monarch-cpu', `${Math.min(100, rank.cpuPercent ?? 0)}%`);
      if (hasCards) {
        setText(tile.children[1], rank.state === 'waiting' ? rank.detail.replace('waiting ', '') : STATES[rank.state]);
        setText(tile.children[2], usage.join(' · ') || rank.detail);
      }
    });
    const keys = Object.entries(STATES).flatMap(([state, words]) => {
      const count = ranks.filter(rank => rank.state === state).length;
      const key = element('span', 'monarch-key', {}, `${count} ${words}`);
      key.dataset.state = state;
      return count ? [key] : [];
    });
    const total = element('span', 'monarch-total', { title: 'All ranks together' }, describeUsage(ranks).join(' · '));
    this.legend.replaceChildren(...keys, total);
    this.choose(this.chosen);
  }

  /** Mark the ranks that the log is filtered to. */
  choose(ranks: number[]): void {
    this.chosen = ranks;
    const chosen = new Set(ranks);
    [...this.tiles.children].forEach((tile, rank) => (tile.ariaPressed = String(chosen.has(rank))));
  }

  private makeTile(index: number, isCard: boolean): HTMLElement {
    const tile = element('button', 'monarch-tile', { type: 'button' }, element('b', '', {}, String(index)));
    tile.onclick = event => this.onClick(this.ranks[index], event);
    if (isCard) {
      tile.append(element('span', 'monarch-state'), element('span', 'monarch-usage'));
    }
    return tile;
  }
}

function describeUsage(ranks: Rank[]): string[] {
  const total = (field: 'cpuPercent' | 'memoryBytes' | 'gpuBytes', describe: (sum: number) => string) => {
    const known = ranks.flatMap(rank => rank[field] ?? []);
    return known.length ? [describe(known.reduce((a, b) => a + b))] : [];
  };
  return [
    ...total('cpuPercent', percent => `CPU\xa0${percent.toFixed(0)}%`),
    ...total('memoryBytes', describeBytes),
    ...total('gpuBytes', bytes => `GPU\xa0${describeBytes(bytes)}`),
  ];
}

function describeBytes(bytes: number): string {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(0)}\xa0MB` : `${(bytes / 1e9).toFixed(1)}\xa0GB`;
}
